"""The examples and the benchmarks, run briefly as a user would run them."""

import re
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized

from support import base


@pytest.mark.slow
class ExampleTest(base.TestCase):
    def output(self, *arguments):
        result = base.run_python(*arguments)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def node_accuracy(self, example, path, *flags):
        output = self.output(f"examples/{example}.py", f"--data={path}", *flags)
        return float(re.search(r"mean test accuracy ([\d.]+)%", output)[1])

    def test_digits_learns_as_its_dense_twin_does(self):
        output = self.output("examples/digits.py", "--epochs=5", "--blocks=16")
        sparse, dense = map(float, re.findall(r"([\d.]+)%", output))
        self.assertGreaterEqual(sparse, 95)
        self.assertAlmostEqual(sparse, dense, delta=1)

    @parameterized.parameters("gcn", "gat")
    def test_graph_networks_label_nodes_by_their_neighbours(self, example):
        """Two cliques, whose nodes have features of their own: only edges can carry a label."""
        labels, nodes = np.arange(40) % 2, np.arange(40)
        matrices = {"adj": labels[:, None] == labels[None], "features": np.eye(40)}
        arrays = {
            f"{name}_{part}": getattr(scipy.sparse.csr_array(matrix, dtype="float32"), part)
            for name, matrix in matrices.items()
            for part in ("data", "indices", "indptr", "shape")
        }
        splits = {"train_idx": nodes[:4], "val_idx": nodes[4:8], "test_idx": nodes[8:]}
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "cliques.npz")
        np.savez(path, labels=labels, **arrays, **splits)
        self.assertEqual(self.node_accuracy(example, path, "--seeds=1", "--epochs=30"), 100)

    @parameterized.parameters(("cora", 81.5), ("citeseer", 70.3))
    def test_gcn_reproduces_the_paper(self, name, published):
        accuracy = self.node_accuracy("gcn", base.data_file(f"planetoid/{name}.npz"))
        self.assertAlmostEqual(accuracy, published, delta=0.8)

    def test_char_lstm_learns_from_context(self):
        flags = "--hidden=64", "--block=8", "--links=1", "--steps=40", "--rate=0.03"
        output = self.output("examples/char_lstm.py", "--timings=1", *flags)
        rows = re.findall(r"^(?:sparse|dense) +\d+ +([\d,]+) +([\d.]+) +\d+ ms", output, re.M)
        (sparse, dense), bits = np.array([(int(n.replace(",", "")), float(b)) for n, b in rows]).T
        self.assertAlmostEqual(sparse / dense, 1, delta=0.02)
        self.assertLess(bits.max(), 4)  # the characters' frequencies alone give about 4.6

    def transformer(self, peer, *flags):
        flags += "--length=128", "--window=16", "--heads=2", "--batch=8", "--steps=80"
        output = self.output("examples/transformer.py", "--generate=40", *flags)
        bits = re.findall(rf"^(?:jsparse|{peer}) +([\d.]+) +\d+ ms", output, re.M)
        ours, theirs = map(float, bits)
        self.assertLess(ours, 4)  # the characters' frequencies alone give about 4.6
        self.assertAlmostEqual(ours, theirs, delta=0.03)
        self.assertLess(float(re.search(r"full forward pass by at most (\S+)\.", output)[1]), 1e-4)

    def test_transformer_learns_as_with_dense_attention_and_decodes_its_full_pass(self):
        self.transformer("dense attention")

    def test_transformer_learns_with_experts_as_on_jaxs_ragged_dot(self):
        self.transformer("jax.lax.ragged_dot", "--experts=4")

    def test_rigl_learns_with_one_compilation(self):
        output = self.output("examples/rigl.py", "--seeds=1", "--steps=600")
        self.assertGreater(float(re.search(r"RigL +([\d.]+)%", output)[1]), 90)
        moved = dict(re.findall(r"^(\w+) .* ([\d.]+)% of entries moved", output, re.M))
        self.assertEqual(float(moved["static"]), 0)
        self.assertGreater(float(moved["RigL"]), 0)
        self.assertIn("Compilations of the step: 1\n", output)

    def test_poisson_has_the_right_gradient_and_recovers_the_coefficients(self):
        output = self.output("examples/poisson.py", "--cells=12", "--regions=2", "--steps=150")
        self.assertLess(float(re.search(r"finite differences by (\S+)", output)[1]), 1e-6)
        self.assertLess(float(re.search(r"coefficient is ([\d.]+)% off", output)[1]), 1)
        error = float(re.search(r"error of (\S+) from the exact", output)[1])
        self.assertAlmostEqual(error, (np.pi / 12) ** 2 / 4, delta=1e-3)  # of these elements

    def test_gpt2_is_pruned_fine_tuned_and_restored(self):
        try:
            files = ["config.json", "model.safetensors", "tokenizer.json"]
            model = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
        except OSError as error:
            self.skipTest(f"distilbert/distilgpt2 cannot be downloaded: {error}")
        text = base.ROOT / "LICENSE"
        flags = "--length=32", "--windows=4", "--batch=2", "--tokens=2", "--timings=1", "--steps=2"
        flags += f"--model={model}", f"--data={text}", "--sparsities=0.5", "--methods=wanda"
        output = self.output("examples/prune_gpt2.py", *flags)
        rows = re.findall(r"^(?:dense|wanda) +\d+% +([\d.]+) +([\d.]+) ", output, re.M)
        (dense_loss, dense_size), (loss, size) = np.float64(rows)
        self.assertLess(dense_loss, 4)  # an untrained model has 10.8
        self.assertBetween(loss, dense_loss, dense_loss + 0.7)
        # Half of the blocks' 42.5 million weights go, and a bit for each of them is added.
        self.assertAlmostEqual(dense_size - size, 42.5 * (4 / 2 - 1 / 8), delta=0.2)

    def test_benchmarks_print_the_rows_asked_for(self):
        flags = "--workloads=pruned-98,small-world-8", "--entrants=jsparse,scipy", "--repeats=1"
        output = self.output("-m", "benchmarks", "--tables=csr,bsr", *flags)
        self.assertRegex(output, r"\| pruned-98 \| [\d.]+ \|.*x \(1.15x: ")
        self.assertLen(re.findall(r"\| small-world-8 \|", output), 2)
        self.assertNotIn("pruned-90", output)

    def test_benchmarks_refuse_a_wrong_result(self):
        program = (
            "import numpy as np; from absl import flags; from benchmarks import harness;"
            "flags.FLAGS(['']); wrong = harness.Entrant(lambda: np.ones(2), np.array([1, 1.001]));"
            "harness.race({'careless': lambda: wrong})"
        )
        self.assertIn("careless is off by 0.001", base.run_python("-c", program).stderr)

"""Saved Flax models, and the programs and checkpoints of the released layers."""

import itertools
import json
import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from absl.testing import parameterized
from flax import nnx

import jsparse
from jsparse.nnx import PatternVariable, SparseLinear, finalize, migrate, prune, restore, save

from support import base, stored_layers
from support.matrices import normal
from support.pruned_models import Transformer, run
from support.stored_layers import ADAM, MASK, adam_step, outputs

V1 = stored_layers.folder("v1")
EXPECTED = json.loads((V1 / "expected.json").read_text())


def opened(path, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def unpickled(name):
    return pickle.loads((V1 / f"{name}.pickle").read_bytes())


class FolderTestCase(base.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "model"


class SaveTest(FolderTestCase):
    @parameterized.product(
        final=(True, False), block=((1, 1), (4, 5)), dtype=("float32", "bfloat16")
    )
    @pytest.mark.sweep(stride=7)
    def test_restores_from_any_form_of_the_model(self, final, block, dtype):
        model = Transformer(param_dtype=jnp.dtype(dtype))
        for sparsity in 0.3, 0.6:
            prune(model, sparsity, block_shape=block, filter=nnx.Not(nnx.PathContains("key")))
        if final:
            finalize(model)
        save(model, self.path)
        self.assertEqual(list(self.folder.iterdir()), [self.path])
        dense, other = (Transformer(1, param_dtype=jnp.dtype(dtype)) for _ in range(2))
        prune(other, 0.9, filter=nnx.PathContains("stack"))
        for template in (
            dense,
            nnx.eval_shape(lambda: Transformer(param_dtype=jnp.dtype(dtype))),
            other,
        ):
            restored = restore(template, self.path)
            self.assert_close(restored, model, 0)
            self.assert_equal(run(restored), run(model))
        self.assertIs(type(dense.head), nnx.Linear)

    @pytest.mark.slow
    def test_restores_in_a_new_process(self):
        prune(model := Transformer(), 0.8)
        finalize(model)
        save(model, self.path)
        program = f"""if True:
            from flax import nnx
            import jsparse.nnx
            from support.pruned_models import Transformer, run
            model = jsparse.nnx.restore(nnx.eval_shape(Transformer), {str(self.path)!r})
            print(run(model).tolist())
        """
        result = base.run_python("-c", program)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assert_close(np.array(json.loads(result.stdout)), run(model), 1e-5)

    @parameterized.parameters((0.5, 0.54), (0.9, 0.14), (0.99, 0.03))
    @pytest.mark.sweep
    def test_size_on_disk_and_in_the_state(self, sparsity, share):
        prune(layer := nnx.Linear(512, 512, use_bias=False, rngs=nnx.Rngs(0)), sparsity)
        finalize(layer)
        save(layer, self.path)
        in_state = sum(leaf.nbytes for leaf in jax.tree.leaves(layer))
        self.assertLess(max(in_state, self.path.stat().st_size), share * 4 * 512**2)

    def test_every_layer_and_kind_of_variable(self):
        def build(seed, mask):
            model = stored_layers.model(seed, mask)
            repeated = jsparse.Pattern.from_csr([0, 3, 3], [1, 0, 1], (2, 2))
            model["repeated"] = SparseLinear(repeated, rngs=nnx.Rngs(seed))
            model["dropout"] = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
            model["count"] = nnx.Variable(seed)
            return model

        save(model := build(3, MASK), self.path)
        restored = restore(build(4, 1 - MASK), self.path)
        self.assert_equal(outputs(restored), outputs(model))
        self.assertEqual(restored["count"].get_value(), 3)
        for name, x in ("dropout", jnp.ones(50)), ("repeated", jnp.eye(2)):
            self.assert_equal(restored[name](x), model[name](x))

    @pytest.mark.slow
    def test_restores_onto_the_mesh_of_an_abstract_model(self):
        def build():
            init = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
            rngs = nnx.Rngs(0)
            return nnx.Sequential(
                *(nnx.Linear(8, 8, kernel_init=init, rngs=rngs) for _ in range(2))
            )

        with jax.set_mesh(mesh := jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))):
            prune(model := build(), 0.5, filter=nnx.PathContains(0))
            save(model, self.path)
            restored = restore(nnx.eval_shape(build), self.path)
            first, second = (layer.kernel[...].sharding for layer in restored.layers)
            self.assertEqual((first.mesh, second.spec), (mesh, jax.P(None, "model")))
            self.assert_equal(restored(normal(8)), model(normal(8)))

    def test_errors_name_the_cause(self):
        def build(size=4, **options):
            return nnx.Sequential(nnx.Linear(4, size, rngs=nnx.Rngs(0), **options))

        prune(model := build(), 0.5)
        save(model, self.path)
        save(build(), dense := self.folder / "dense")
        (cut := self.folder / "cut").write_bytes(self.path.read_bytes()[:-30])
        np.savez(foreign := self.folder / "foreign.npz", x=1)
        np.savez(later := self.folder / "later.npz", header='{"format": 3}')
        for message, template, path in (
            (r"layers/0/kernel was stored for the shape \(4, 4\)", build(5), self.path),
            (r"has layers/0/bias, but the model does not", build(use_bias=False), self.path),
            ("has layers/0/bias", nnx.Sequential(), self.path),
            (r"layers/0/bias was stored with the shape \(4,\)", build(5), dense),
            ("must be dense in the model", model, dense),
            ("damaged", build(), cut),
            ("not written by", build(), foreign),
            ("later jsparse", build(), later),
            ("is a folder", build(), self.folder),
        ):
            self.assertRaisesRegex(ValueError, message, restore, template, path)
        self.assertRaisesRegex(TypeError, "abstract", save, nnx.eval_shape(build), self.path)
        self.assert_close(restore(build(), self.path), model, 0)

    def test_format_2_still_opens(self):
        """A failure means that users' files no longer open. Add a migration; keep the files."""
        folder = stored_layers.folder("v2")
        expected = np.array(json.loads((folder / "expected.json").read_text()))
        abstract = nnx.eval_shape(stored_layers.dense_model)
        self.assert_close(outputs(restore(abstract, folder / "model.npz")), expected)
        model = stored_layers.pruned_model(seed=1)
        nnx.update(model, opened(folder / "state", nnx.state(model)))
        self.assert_close(outputs(model), expected)
        self.assert_close(outputs(pickle.loads((folder / "module.pickle").read_bytes())), expected)


class Format1Test(FolderTestCase):
    """A failure means that users' files no longer open. Add a migration; keep the files."""

    def check(self, model, adam=None):
        self.assert_close(outputs(model), np.array(EXPECTED["outputs"]))
        if adam is not None:
            adam_step(model, adam)
            self.assert_close(outputs(model), np.array(EXPECTED["after a step"]), 1e-5)

    def test_pickled_modules_work_as_they_are(self):
        self.check(unpickled("module"), unpickled("adam"))
        self.check(nnx.merge(*unpickled("split")))

    def test_layers_on_given_patterns_need_no_migration(self):
        layer = stored_layers.model(1, 1 - np.roll(MASK, 1))["layers"][2]
        optimizer = nnx.Optimizer(layer, ADAM, wrt=nnx.Param)
        run = opened(V1 / "dynamic", {"model": nnx.state(layer), "optimizer": nnx.state(optimizer)})
        nnx.update(layer, run["model"])
        nnx.update(optimizer, run["optimizer"])
        stored_layers.dynamic_step(layer, optimizer)
        self.assert_close(layer.matrix.to_dense(), np.array(EXPECTED["dynamic after a step"]))

        model = stored_layers.model(1)
        state = nnx.state(model)
        state["train"] = nnx.state(unpickled("module"))["train"]
        restored = opened(V1 / "state", {"model": state, "adam": unpickled("adam")})["model"]
        nnx.update(model["layers"], restored["layers"])
        self.assert_close(model["layers"], unpickled("module")["layers"], 0)

    def test_model_and_optimizer_are_migrated(self):
        model = stored_layers.model(1)
        target = {"model": nnx.state(model), "adam": ADAM.init(nnx.state(model, nnx.Param))}
        run = migrate(opened(V1 / "state"), target)
        nnx.update(model, run["model"])
        self.check(model, run["adam"])

    def test_parameters_pure_dicts_and_pickles_are_migrated(self):
        def pure(model):
            return nnx.to_pure_dict(nnx.state(model))

        for stored, state_of in (
            (opened(V1 / "params"), lambda model: nnx.state(model, nnx.Param)),
            (opened(V1 / "pure"), pure),
            (unpickled("pure"), pure),
            (unpickled("split")[1], nnx.state),
        ):
            model = stored_layers.model(1)
            nnx.update(model, migrate(stored, state_of(model)))
            self.check(model)

    def test_a_pruned_layer_is_migrated_onto_its_own_pattern_only(self):
        def model(mask):
            model, linear = stored_layers.model(1), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            linear.kernel[...] = jnp.asarray(mask, jnp.float32)
            model["layers"][0] = SparseLinear.from_linear(linear, 9 / 16)
            return model

        stored, same = opened(V1 / "state")["model"], model(MASK)
        nnx.update(same, migrate(stored, nnx.state(same)))
        self.check(same)
        for message, other in (
            ("another pattern", model(MASK.T)),
            ("values_[0-9a-f]{32}", stored_layers.model(1, MASK.T)),
        ):
            self.assertRaisesRegex(ValueError, message, migrate, stored, nnx.state(other))


class ReleasedProgramTest(base.TestCase):
    def test_a_static_kernel_is_read_and_written_as_a_matrix(self):
        given = stored_layers.model(0)["layers"][0]
        pruned = SparseLinear.from_linear(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), 0.5)
        other, x = jsparse.CSR.from_dense(np.float32(np.tri(4))), normal(4)
        for layer in given, pruned:
            kernel, before = layer.kernel, layer(x)
            self.assertIsInstance(kernel, nnx.Param)
            self.assertIsNone(layer.pattern)
            self.assertEqual((kernel.get_value(), kernel.shape), (layer.matrix, (4, 4)))
            kernel.set_value(2 * kernel.get_value())
            self.assert_close(layer(x), 2 * before)
            self.assert_close(jax.tree.map(jnp.negative, kernel).get_value(), -layer.matrix)
            layer.kernel.set_value(other)
            self.assert_close(nnx.jit(lambda own: x @ own.kernel.get_value())(layer), x @ np.tri(4))
            layer.kernel = nnx.Param(-other)
            self.assert_close(layer(x), -x @ np.tri(4))

    def test_a_layer_on_a_given_static_pattern_has_only_parameters(self):
        layer = stored_layers.model(0)["layers"][0]
        graphdef, params = nnx.split(layer, nnx.Param)
        opt = jsparse.optim.sgd(1.0)
        stepped, _ = opt.step(params, jax.tree.map(jnp.ones_like, params), opt.init(params))
        self.assert_close(nnx.merge(graphdef, stepped).matrix.values, layer.matrix.values - 1)

    def test_a_dynamic_pattern_is_read_and_written_as_a_pattern(self):
        layer = stored_layers.model(0)["layers"][2]
        self.assertIsInstance(layer.pattern, PatternVariable)
        self.assertEqual(layer.pattern.get_value().static(), layer.matrix.pattern.static())
        layer.pattern.set_value(jsparse.Pattern.from_mask(np.eye(4)).dynamic(9))
        self.assert_equal(layer.matrix.to_dense(), np.diag(layer.kernel[:4]))

    def test_a_tensor_train_is_read_and_written_as_a_table(self):
        layer, ids = stored_layers.model(0)["train"], np.array([[1], [5]])
        table = jsparse.TTEmbedding.create(jax.random.key(1), 6, 4, [2, 2]).with_cache(2)
        layer.embedding.set_value(table)
        self.assertEqual(layer.embedding.get_value().ranks, table.ranks)
        self.assert_close(layer(ids), jsparse.embedding_bag(table, ids))
        optimizer = nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(layer, nnx.grad(lambda layer: layer(ids).sum())(layer))
        self.assertLess(layer(ids).sum(), jsparse.embedding_bag(table, ids).sum())

    def test_layers_share_weights(self):
        first, second = (stored_layers.model(seed) for seed in (0, 1))
        second["layers"][0].kernel = first["layers"][0].kernel
        second["train"].embedding = first["train"].embedding
        count = len(jax.tree.leaves(nnx.state(first)))
        self.assertLen(jax.tree.leaves(nnx.state((first, second))), 2 * count - 3)
        foreign = nnx.Dict(layer=first["layers"][0], kernel=first["layers"][0].kernel)
        self.assertRaisesRegex(TypeError, "To tie weights", nnx.state, foreign)

    def test_a_kernel_takes_its_pattern_along(self):
        def layers():
            dense = (nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(seed)) for seed in (0, 1))
            given = SparseLinear(jsparse.Pattern.from_mask(MASK), use_bias=False, rngs=nnx.Rngs(0))
            return [*(SparseLinear.from_linear(own, 9 / 16) for own in dense), given]

        for to, source in itertools.permutations(range(3), 2):
            own = layers()
            own[to].kernel = own[source].kernel
            self.assertEqual(own[to].matrix, own[source].matrix)
        pruned, _, given = layers()
        nnx.update(pruned, nnx.state(given))
        self.assertRaisesRegex(ValueError, "another pattern", pruned, normal(4))

    def test_restoring_keeps_ties_and_given_patterns(self):
        def build(seed):
            first, second = (stored_layers.model(seed)["layers"][0] for _ in range(2))
            second.kernel = first.kernel
            return nnx.Sequential(first, second)

        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "model")
        save(model := build(0), path)
        restored = restore(build(1), path)
        self.assertEqual(nnx.graphdef(restored), nnx.graphdef(model))
        self.assert_close(restored, model, 0)

"""Predicts film ratings from embedding tables, at the cost of the rows that each batch touches.

    python examples/recommender.py
    python examples/recommender.py --data FOLDER

The folder holds a MovieTweetings snapshot (Dooms, De Pessemier and Martens, CrowdRec 2013):
`*ratings.dat`, with lines `user::film::rating::time`, and `*movies.dat`, with lines
`film::title::genre|genre`. Without it, the ratings are synthetic.
"""

import functools
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jsparse

_DATA = flags.DEFINE_string("data", None, "A folder with *ratings.dat and *movies.dat.")
_EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the training ratings.", lower_bound=1)
_CACHE = flags.DEFINE_bool("cache", False, "Keep the tables on the host, behind small caches.")
_TENSOR_TRAIN = flags.DEFINE_bool("tensor_train", False, "Also try a tensor-train table of users.")

# A row is a bias and then this many factors.
FACTORS, BATCH = 15, 512
BIAS_PENALTY, FACTOR_PENALTY = 0.15, 0.5
RATE, INITIAL_ACCUMULATOR = 0.15, 5.0
OPTIMIZER = jsparse.optim.adagrad(RATE, initial_accumulator=INITIAL_ACCUMULATOR)

Tables = dict[str, jax.Array]


class Ratings(NamedTuple):
    users: Any
    films: Any
    genres: Any  # [ratings, most genres of a film], padded with -1
    scores: Any

    def take(self, positions: np.ndarray) -> "Ratings":
        return Ratings(*(column[positions] for column in self))


def read(folder: Path) -> Ratings:
    def fields(pattern: str) -> list[list[str]]:
        if len(paths := sorted(folder.glob(pattern))) != 1:
            raise ValueError(f"expected one file like {pattern}, found {len(paths)}")
        return [line.split("::") for line in paths[0].read_text("utf-8").splitlines() if line]

    genres = {film: set(names.split("|")) - {""} for film, *_, names in fields("*movies.dat")}
    numbers = {name: i for i, name in enumerate(sorted(set().union(*genres.values())))}
    users, films, scores, _ = zip(*fields("*ratings.dat"), strict=True)
    film_names, film_ids = np.unique(films, return_inverse=True)
    bags = np.full((len(film_names), max(map(len, genres.values()), default=0)), -1)
    for bag, film in zip(bags, film_names, strict=True):
        own = sorted(numbers[name] for name in genres.get(film, ()))
        bag[: len(own)] = own
    user_ids = np.unique(users, return_inverse=True)[1]
    return Ratings(user_ids, film_ids, bags[film_ids], np.array(scores, np.float32))


def synthesise(users: int = 2000, films: int = 1000, count: int = 50_000) -> Ratings:
    """Users who are more or less generous, and like some genres; films that are better or worse."""
    rng = np.random.default_rng(0)
    bags = rng.integers(12, size=(films, 3))
    bags[:, 1:][rng.random((films, 2)) < 0.5] = -1
    user, film = rng.integers(users, size=count), (films * rng.random(count) ** 2).astype(int)
    taste = rng.normal(size=(users, 2)) @ rng.normal(size=(2, 12))
    liking = np.mean(taste[user[:, None], bags[film]], axis=1, where=bags[film] >= 0)
    scores = 6 + rng.normal(size=users)[user] + rng.normal(size=films)[film] + liking
    scores = np.clip(np.round(scores + rng.normal(size=count) / 2), 0, 10)
    return Ratings(user, film, bags[film], scores.astype(np.float32))


def new_tables(ratings: Ratings) -> Tables:
    names = ("users", "films", "genres")
    sizes = (getattr(ratings, name).max(initial=0) + 1 for name in names)
    keys = jax.random.split(jax.random.key(0), len(names))
    return {
        name: 0.05 * jax.random.normal(key, (size, 1 + FACTORS))
        for name, size, key in zip(names, sizes, keys, strict=True)
    }


def look_up(tables: Tables, batch: Ratings) -> Tables:
    """One row for each rating from each table. A film's genres are a bag."""
    return {
        "users": jsparse.embedding_bag(tables["users"], batch.users[:, None]),
        "films": jsparse.embedding_bag(tables["films"], batch.films[:, None]),
        "genres": jsparse.embedding_bag(tables["genres"], batch.genres, mode="mean"),
    }


def predict(rows: Tables) -> jax.Array:
    """The difference from the mean rating."""
    user, film = rows["users"], rows["films"] + rows["genres"]
    return user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(axis=1)


def loss(rows: Tables, targets: jax.Array) -> jax.Array:
    squares = rows["users"] ** 2 + rows["films"] ** 2
    penalty = BIAS_PENALTY * squares[:, 0].sum() + FACTOR_PENALTY * squares[:, 1:].sum()
    return (((predict(rows) - targets) ** 2).sum() + penalty) / 2


# With the tables and their state donated, the step changes them in place.
@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(tables: Tables, state: Any, batch: Ratings, mean: float) -> tuple[Tables, Any]:
    by_rating = jax.grad(loss)(look_up(tables, batch), batch.scores - mean)
    grads = {
        "users": jsparse.RowSparse(batch.users, by_rating["users"]),
        "films": jsparse.RowSparse(batch.films, by_rating["films"]),
        "genres": jsparse.RowSparse(batch.genres, by_rating["genres"], mode="mean"),
    }
    return OPTIMIZER.step(tables, grads, state)


def new_cache(table: jax.Array) -> jsparse.cache.EmbeddingCache:
    """A stored row ends with its Adagrad accumulator, which changes by addition too."""
    store = jsparse.cache.ArrayStore(np.hstack([table, np.full_like(table, INITIAL_ACCUMULATOR)]))
    return jsparse.cache.EmbeddingCache(store, len(table) // 10, policy="lfu", push_bound=10)


@jax.jit
def row_deltas(rows: Tables, batch: Ratings, mean: float) -> Tables:
    tables = {name: own[:, : 1 + FACTORS] for name, own in rows.items()}
    sums = {name: own[:, 1 + FACTORS :] for name, own in rows.items()}
    new, state = train_step(tables, OPTIMIZER.init(tables)._replace(accumulator=sums), batch, mean)
    return {name: jnp.hstack([new[name], state.accumulator[name]]) - rows[name] for name in rows}


def cached_step(caches: dict[str, Any], batch: Ratings, mean: float) -> None:
    """Trains the batch's distinct rows as small tables, and sends back how they changed."""
    ids, rows = {}, {}
    for name, cache in caches.items():
        given = getattr(batch, name)
        distinct = np.unique(given[given >= 0])
        ids[name] = np.pad(distinct, (0, given.size - len(distinct)), constant_values=-1)
        rows[name] = cache.lookup(ids[name])
        batch = batch._replace(**{name: np.where(given < 0, -1, np.searchsorted(distinct, given))})
    for name, deltas in row_deltas(rows, batch, mean).items():
        caches[name].update(ids[name], deltas)


def train_compressed(tables: Tables, train: Ratings, mean: float) -> Any:
    """Trains with the users in tensor-train form. The cores are small: their gradient is dense."""

    @jax.jit
    def step(tables: Any, state: Any, batch: Ratings) -> Any:
        grads = jax.grad(lambda tables: loss(look_up(tables, batch), batch.scores - mean))(tables)
        return OPTIMIZER.step(tables, grads, state)

    key, shape = jax.random.key(1), tables["users"].shape
    tables = {**tables, "users": jsparse.TTEmbedding.create(key, *shape, [16], variance=0.05**2)}
    state, rng, count = OPTIMIZER.init(tables), np.random.default_rng(0), len(train.scores)
    size = min(BATCH, count)
    for _ in range(_EPOCHS.value):
        for positions in rng.permutation(count)[: count // size * size].reshape(-1, size):
            tables, state = step(tables, state, train.take(positions))
    return tables


def film_means(train: Ratings, films: np.ndarray) -> np.ndarray:
    """Each film's mean training score, or the overall mean if it has none."""
    counts = np.bincount(train.films, minlength=films.max() + 1)[films]
    totals = np.bincount(train.films, train.scores, minlength=films.max() + 1)[films]
    return np.where(counts > 0, totals / np.maximum(counts, 1), train.scores.mean())


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    try:
        ratings = synthesise() if _DATA.value is None else read(Path(_DATA.value))
        if len(ratings.scores) < 10:
            raise ValueError("there are too few ratings to hold out a tenth")
    except (OSError, ValueError) as error:
        raise app.UsageError(f"Cannot read {_DATA.value}: {error}. See --help.") from error
    rng = np.random.default_rng(0)
    order = rng.permutation(len(ratings.scores))
    held_out, train = map(ratings.take, np.split(order, [len(order) // 10]))
    tables, mean = new_tables(ratings), float(train.scores.mean())
    state = OPTIMIZER.init(tables)
    caches = {name: new_cache(table) for name, table in tables.items() if _CACHE.value}
    sizes = ", ".join(f"{len(table)} {name}" for name, table in tables.items())
    print(f"{len(order)} {'synthetic ' * (_DATA.value is None)}ratings; {sizes}")

    def error(predicted: Any) -> float:
        return float(np.sqrt(np.mean((predicted - held_out.scores) ** 2)))

    size = min(BATCH, len(train.scores))
    steps = len(train.scores) // size
    for epoch in range(1, _EPOCHS.value + 1):
        start = time.perf_counter()
        for positions in rng.permutation(len(train.scores))[: steps * size].reshape(steps, size):
            if caches:
                cached_step(caches, train.take(positions), mean)
            else:
                tables, state = train_step(tables, state, train.take(positions), mean)
        for name, cache in caches.items():
            cache.flush()
            tables[name] = cache.store.read(np.arange(len(tables[name])))[:, : 1 + FACTORS]
        jax.block_until_ready(tables)
        milliseconds = 1e3 * (time.perf_counter() - start) / steps
        model = error(mean + predict(look_up(tables, held_out)))
        print(f"epoch {epoch}: held-out RMSE {model:.3f}, {milliseconds:.2f} ms a step", flush=True)
    for name, cache in caches.items():
        print(f"{name}: {cache.stats.miss_rate:.0%} of rows missed the cache")
    if _TENSOR_TRAIN.value:
        compressed = train_compressed(new_tables(ratings), train, mean)
        for name, own in ("full", tables), ("tensor-train", compressed):
            rmse = error(mean + predict(look_up(own, held_out)))
            print(f"{name} users: {own['users'].nbytes / 1e3:.1f} kB, held-out RMSE {rmse:.3f}")
    print(
        f"held-out RMSE: model {model:.3f}, film means "
        f"{error(film_means(train, held_out.films)):.3f}, global mean {error(mean):.3f}"
    )


if __name__ == "__main__":
    app.run(main)

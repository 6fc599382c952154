"""`Search`, judged by what it finds. Most tests share two columns, and so their programs."""

import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import jaxgp
from jaxgp import acquisition
from jaxgp.acquisition import Search


@pytest.fixture
def mode():
    return "x64 off"


def bowl(X):
    return np.sum((np.atleast_2d(X) - [0.3, 0.6]) ** 2, axis=1)


def run(search, function, steps, q=1):
    for _ in range(steps):
        X = search.ask(q)
        search.tell(X, function(X))
    return search


def test_it_finds_the_minimum_in_any_units_and_then_compiles_nothing(mode, compilations):
    plain = run(Search([0, 0], [1, 1]), bowl, 20)
    lower, span = np.array([1.7e9, -1e-6]), np.array([3600, 2e-6])
    with compilations() as compiled:
        raw = run(Search(lower, lower + span), lambda X: 5e7 + 1e4 * bowl((X - lower) / span), 20)
        best = (raw.best() - lower) / span
    assert not compiled
    assert bowl(plain.best()) == plain.y.min() < 1e-4 and bowl(best) < 1e-4
    np.testing.assert_allclose((raw.X[:7] - lower) / span, plain.X[:7], atol=1e-3)


def test_a_corner_or_a_constant_is_never_proposed_twice(mode):
    for function in (lambda X: X.sum(axis=1), lambda X: np.zeros(len(X))):
        search = run(Search([0, 0], [1, 1]), function, 25)
        assert pdist(search.X, "chebyshev").min() > 1e-5
        assert function(search.best()[None]) == 0


def test_best_is_not_a_lucky_value(mode, rng):
    X, search = rng.random((60, 2)), Search([0, 0], [1, 1])
    y = bowl(X) + 0.05 * rng.normal(size=60)
    lucky = np.argsort(bowl(X))[20]
    y[lucky] = y.min() - 0.01
    search.tell(X, y)
    assert bowl(search.best()) < 0.02 < bowl(X[lucky])


def test_pending_points_count_until_they_are_told_or_cancelled(mode):
    search = run(Search([0, 0], [1, 1]), bowl, 1, q=6)
    points = np.vstack([search.ask() for _ in range(4)])
    assert pdist(points).min() > 0.02
    search.tell(points[2].round(2), bowl(points[2]))
    search.cancel(points[0])
    np.testing.assert_array_equal(search.pending, points[[1, 3]])


def test_failures_and_constraints_are_kept_out_of(mode):
    failing = run(Search([0, 0], [1, 1]), lambda X: np.where(X[:, 0] < 0.5, np.nan, bowl(X)), 35)
    assert bowl(failing.best()) < 0.06 and np.isnan(failing.y).mean() < 0.65

    search = Search([0, 0], [1, 1])
    for _ in range(25):
        X = search.ask()
        search.tell(X, bowl(X), constraints=0.5 - X[:, 0])
    assert search.best()[0] >= 0.5 and bowl(search.best()) < 0.041


def test_a_discrete_space_is_tried_once_in_batches_and_its_maximum_found(mode):
    def reward(X):
        return np.take([0, 3, 1], X[:, 1].astype(int) - 1) - (X[:, 0] - 2) ** 2 / 9

    search = Search([-3, 1], [4, 3], integers=[0], categories=[1], minimize=False)
    assert run(search, reward, 5, q=3).best().tolist() == [2, 2]
    assert len(np.unique(run(search, reward, 3, q=3).X, axis=0)) == 24
    with pytest.raises(ValueError, match="0 points of the space are left"):
        search.ask()
    search.tell([2, 2], 2.9)  # Another value for the same point shows noise.
    assert search.ask(3).shape == (3, 2)


def test_a_saved_search_goes_on_as_it_would_have(mode, tmp_path):
    for steps in (3, 9):
        search = run(Search([0, 0], [1, 1], seed=4), bowl, steps)
        search.ask()
        jaxgp.save(tmp_path / "search", search)
        copies = jaxgp.load(tmp_path / "search"), pickle.loads(pickle.dumps(search))
        expected = run(search, bowl, 4).X
        for resumed in copies:
            np.testing.assert_array_equal(run(resumed, bowl, 4).X, expected)


@pytest.mark.parametrize(
    ("X", "y", "constraints", "message"),
    [
        ([[0.5, 1], [1.2, 1]], [1, 2], None, r"X\[1, 0\] is 1.2"),
        ([0.5, 1.5], 1, None, "whole numbers from 0"),
        ([np.nan, 1], 1, None, "is nan"),
        ([[0.5, 1, 2]], [1], None, r"shape \(n, 2\)"),
        ([[0.5, 1]], [1, 2], None, "one value for each"),
        ([[0.5, 1]], [1], [[0.0]], "0 constraints"),
    ],
)
def test_a_refused_result_loses_nothing(X, y, constraints, message):
    search = Search([0, 0], [1, 3], integers=[1])
    search.tell(search.ask(3)[:2], [1.0, None])
    before = copy.deepcopy(vars(search))
    with pytest.raises(ValueError, match=message):
        search.tell(X, y, constraints=constraints)
    np.testing.assert_equal(vars(search), before)


def test_many_seeds_in_one_vmap_are_each_their_own(rng):
    X, keys = rng.random((3, 8, 2)), jax.random.split(jax.random.key(0), 3)
    y = np.stack([bowl(each) for each in X])

    def step(key, X, y):
        return acquisition.propose(key, X, y, [0, 0], [1, 1]).points

    expected = np.stack([step(*each) for each in zip(keys, X, y, strict=True)])
    np.testing.assert_allclose(jax.vmap(step)(keys, X, y), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_huge_value_hides_nothing(mode, seed):
    X, search = np.random.default_rng(seed).random((24, 2)), Search([0, 0], [1, 1])
    X[0] = 0.3, 0.6
    search.tell(X, np.where(np.arange(24) == 5, 1e6, bowl(X)))
    assert bowl(search.best()) == 0
    penalised = run(
        Search([0, 0], [1, 1], seed=seed), lambda X: bowl(X) + 1e6 * (X[:, 0] > 0.7), 30
    )
    assert bowl(penalised.best()) < 2e-3


def test_labelled_columns_are_matched_by_name(tmp_path):
    search = Search(pd.Series({"T": 20, "p": 1}), {"p": 50, "T": 90})
    search.tell(pd.DataFrame({"p": [2], "T": [80]}), [1], constraints={"cost": 1, "risk": 2})
    jaxgp.save(tmp_path / "search", search)
    search = jaxgp.load(tmp_path / "search")
    search.tell({"p": 3, "T": 70}, 1, constraints=pd.DataFrame({"risk": [4], "cost": [3]}))
    assert search.X.tolist() == [[80, 2], [70, 3]]
    assert search.constraints.tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="has the names"):
        search.tell({"p": 3, "t": 70}, 1, constraints=[0, 0])


def test_failures_need_no_constraints():
    search = Search([0], [1])
    search.tell(search.ask(np.int64(2)), [None, None], constraints=[None, None])
    search.tell(search.ask(2), [1, None], constraints=[[1, np.inf], None])
    np.testing.assert_equal(search.constraints[1:], [[np.nan] * 2, [1, np.inf], [np.nan] * 2])


def test_best_was_itself_found_feasible(mode, rng):
    X, search = np.r_[rng.random((20, 2)).repeat(3, axis=0), [[0.3, 0.6]]], Search([0, 0], [1, 1])
    search.tell(X, bowl(X), constraints=np.r_[-1 + 0.5 * rng.normal(size=60), 0.01])
    assert bowl(search.best()) == bowl(X[:-1]).min()

"""Random operators: their distributions, and what the seed fixes."""

import itertools

import numpy as np
import pytest

from c_api import Model, run
from graphs import parse, save
from harness import read_tensors, write_tensors

COUNT = 40000
# Five standard errors, of a variable whose deviation is 1.
SLACK = 5 / COUNT**0.5
X = {"x": np.full(COUNT, 0.25, np.float32)}

DISTRIBUTIONS = f"""
g (float[{COUNT}] x) => (float[{COUNT}] uniform, float[{COUNT}] normal, double[{COUNT}] wide,
    float16[{COUNT}] narrow, float[{COUNT}] coins, int32[1,{COUNT}] classes,
    float[{COUNT}] dropped, bool[{COUNT}] kept)
    <float[1,3] chances = {{0.2, 0.0, 0.8}}, float ratio = {{0.75}}, bool trains = {{1}}> {{
  uniform = RandomUniform <shape = [{COUNT}], low = 2.0, high = 3.0> ()
  normal = RandomNormalLike <mean = 1.0, scale = 2.0> (x)
  wide = RandomUniformLike <dtype = 11> (x)
  narrow = RandomNormal <shape = [{COUNT}], dtype = 10> ()
  coins = Bernoulli(x)
  logits = Log(chances)
  classes = Multinomial <sample_size = {COUNT}> (logits)
  dropped, kept = Dropout(x, ratio, trains)
}}"""
NOISY = "g (float[500] x) => (float[500] y) { n = RandomNormalLike(x)  y = Add(x, n) }"


def test_distributions(device, tmp_path):
    y = run(save(parse(DISTRIBUTIONS), tmp_path), X, device=device, tune=False)
    for name, mean, deviation in [
        ("uniform", 2.5, 12**-0.5),
        ("normal", 1, 2),
        ("wide", 0.5, 12**-0.5),
        ("narrow", 0, 1),
        ("coins", 0.25, (0.25 * 0.75) ** 0.5),
        ("classes", 1.6, 0.8),
        ("kept", 0.25, (0.25 * 0.75) ** 0.5),
    ]:
        standard = (y[name].astype(np.float64) - mean) / deviation
        assert abs(standard.mean()) < SLACK, name
        assert abs(standard.std() - 1) < SLACK, name
    assert abs(np.mean(np.abs(y["normal"] - 1) > 4) - 0.0455) < SLACK / 4  # Beyond two deviations.
    assert set(y["classes"].flat) == {0, 2}
    np.testing.assert_array_equal(y["dropped"], y["kept"].astype(np.float32))
    for a, b in itertools.combinations(["uniform", "normal", "wide", "coins", "kept"], 2):
        assert abs(np.corrcoef(y[a], y[b])[0, 1]) < SLACK, (a, b)


def test_the_generator_is_philox(device, tmp_path):
    """With no seed, the first node's key is the generator's published result for all zeros."""
    model = parse("g () => (double[3] y) { y = RandomUniform <shape = [3], dtype = 11> () }")

    def philox(counter, key):
        words, keys = [counter, 0, 0, 0], [key % 2**32, key >> 32]
        for _ in range(10):
            first, second = (
                divmod(0xD2511F53 * words[0], 2**32),
                divmod(0xCD9E8D57 * words[2], 2**32),
            )
            words = [
                second[0] ^ words[1] ^ keys[0],
                second[1],
                first[0] ^ words[3] ^ keys[1],
                first[1],
            ]
            keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
        return words[1] << 32 | words[0]

    assert philox(0, 0) == 0xE169C58D6627E8D5
    expected = [(philox(i, philox(0, 0)) >> 11) / 2**53 for i in range(3)]
    assert list(run(save(model, tmp_path), {}, device=device, tune=False)["y"]) == expected


def test_each_run_draws_anew_and_the_seed_fixes_all(device, tmp_path):
    path = save(parse(NOISY), tmp_path)
    write_tensors(tmp_path, {"x": np.zeros(500, np.float32)})

    def draws(seed):
        with Model(path, device=device, tune=False, seed=seed) as model:
            for _ in range(2):
                model.run(tmp_path, tmp_path)
                yield read_tensors(tmp_path, "output")["y"].tobytes()

    first = list(draws(1))
    assert list(draws(1)) == first
    assert len({*first, *draws(2)}) == 4


def test_each_iteration_draws_anew(device, tmp_path):
    model = parse("""g () => (float[4,8] y) <int64 count = {4}, bool yes = {1}> {
      y = Loop(count, yes) <body = b (int64 i, bool go) => (bool go, float[8] u) {
        u = RandomUniform <shape = [8], seed = 1.0> () }>
    }""")
    assert len(set(run(save(model, tmp_path), {}, device=device, tune=False)["y"].flat)) == 32


def test_draws_fuse(opfuse, tmp_path):
    plan = opfuse.json("explain", save(parse(NOISY), tmp_path), "--target", "h100", "--assemble")
    assert len(plan["kernels"]) == 1


@pytest.mark.parametrize(
    "text",
    [
        NOISY,
        """g (float[300] x) => (float[N] y) {
          n = RandomNormalLike(x)  keep = Less(n, x)  y = Compress(n, keep) }""",
    ],
    ids=["sizes_are_fixed", "draws_decide_a_size"],
)
def test_compare_gives_all_sides_the_same_draws(text, opfuse, device, tmp_path):
    path = save(parse(text), tmp_path)
    assert opfuse.json("compare", path, "--device", device, "--no-tune", "--seed", 7)["passed"]

import pytest

pytest.register_assert_rewrite("harness")

from harness import CommandLine


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture(scope="session")
def opfuse():
    return CommandLine()


@pytest.fixture(scope="session")
def why_no_gpu(opfuse):
    """None where there is a GPU."""
    return opfuse.json("devices").get("no_gpu")


@pytest.fixture(autouse=True)
def skip_gpu_tests_without_one(request):
    if request.node.get_closest_marker("gpu") and (why := request.getfixturevalue("why_no_gpu")):
        pytest.skip(f"no GPU: {why}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param

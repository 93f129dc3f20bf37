"""The page of `--report`, in Firefox."""

import onnx
import pytest

from browser import click, start_firefox
from graphs import parse, save
from harness import DATA, normal, save_linear_relu_div, write_tensors
from layered import NODES_IN_LAYER, rename, save_layers, save_mixture, with_weights

CSS = "css selector"
ENTER, ESCAPE = "\ue007", "\ue00c"
MARKUP = """</script><img src=x onerror="document.title='run'"><!-- @SCRIPT@ $&"""


@pytest.fixture(scope="module")
def firefox():
    with start_firefox() as started:
        started.implicitly_wait(30)  # A part of a graph is drawn once it is in view.
        yield started


class Page:
    def __init__(self, firefox, path):
        self.firefox = firefox
        firefox.get(path.as_uri())

    def one(self, selector):
        return self.firefox.find_element(CSS, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.firefox.execute_script(script, selector)

    def node(self, name):
        self.one("#before .item")
        return self.firefox.find_elements(CSS, "#before .item")[
            self.texts("#before .item .faint").index(name)
        ]

    def find(self, name):
        self.one("#find input").clear()
        self.one("#find input").send_keys(name + ENTER)

    def is_in_view(self, selector):
        inner, outer = self.one(selector).rect, self.one(selector.split()[0]).rect
        return outer["y"] <= inner["y"] <= outer["y"] + outer["height"] - inner["height"]


@pytest.fixture
def show(opfuse, firefox, tmp_path):
    """Runs a command with `--report`, and gives its JSON and its page."""

    def run(*args, **options):
        report = opfuse.json(*args, "--report", tmp_path / "page.html", **options)
        return report, Page(firefox, tmp_path / "page.html")

    return run


@pytest.fixture
def mixture(tmp_path):
    return save_mixture(tmp_path / "mixture.onnx")


def test_each_kernel_is_a_group_around_its_nodes(show, mixture):
    report, page = show("explain", mixture, "--products", "generated")
    page.one("#after .step")
    titles = [f"{kernel['number']} {kernel['name']}" for kernel in report["kernels"]]
    assert page.texts("#after .step .label") == titles
    page.one("#before .group")
    frame = page.firefox.find_elements(CSS, "#before .group rect")[
        page.texts("#before .group title").index(titles[-1])
    ].rect

    def is_inside(name):
        box = page.node(name).rect
        return all(
            frame[start] <= box[start] <= frame[start] + frame[size] - box[size]
            for start, size in (("x", "width"), ("y", "height"))
        )

    assert [is_inside(name) for name in ("norm", "out", "tanh", "neg")] == [False, True, True, True]


def test_a_click_leads_from_a_node_to_its_kernel_source_and_reasons(show, mixture):
    report, page = show("explain", mixture, "--products", "library", "--source")
    kernel = report["kernels"][-1]
    page.find("neg")  # It scrolls there.
    click(page.firefox, page.node("tanh"))
    assert page.texts("#details h3.name") == ["tanh", f"{kernel['number']} {kernel['name']}"]
    assert page.texts("#details pre") == [kernel["source"]]
    assert "cuBLASLt's epilogue takes only" in page.one("#details").text
    assert page.texts("#after .chosen .label") == [f"{kernel['number']} {kernel['name']}"]
    assert page.is_in_view("#after .chosen")
    assert page.texts("#before .marked .faint") == ["tanh", "neg"]
    page.one("body").send_keys(ESCAPE)
    assert page.texts("#details pre, .chosen") == []


def test_a_profile_has_bars_and_plots_of_its_times(show, tmp_path):
    report, page = show("profile", save_layers(tmp_path / "model.onnx"), "--device", "cpu")
    shares = [float(text[:-1]) for text in page.texts("#times button span:last-child")]
    measured = [sum(kernel["share"] for kernel in report["kernels"][part::2]) for part in (0, 1)]
    assert shares == pytest.approx([100 * share for share in sorted(measured)[::-1]], abs=0.051)
    assert len(page.texts("#bandwidth .point")) == 2
    click(page.firefox, page.one("#roofline .point"))
    assert "/layer.0/MatMul" in page.one("#details").text
    assert "Measured" in page.texts("#details dt")


def test_the_roofline_has_the_targets_ceilings(show, mixture):
    _, page = show("explain", mixture, "--target", "a100", "--precision", "tf32")
    assert {"fp16", "tf32", "fp32"} <= set(page.texts("#roofline text"))
    assert len(page.texts("#roofline .ceiling")) == 3
    assert page.texts("#times-title") == ["Predicted time on NVIDIA A100"]


def test_split_fp32_has_its_own_roofs_and_bars_name_their_layers(show, tmp_path):
    model = save_layers(tmp_path / "model.onnx", rows=512, width=512)
    report, page = show("explain", model, "--target", "h100", "--products", "generated")
    assert any(kernel.get("splits_fp32") for kernel in report["kernels"])
    assert {"3\u00d7fp16: 357 TFLOP/s", "3\u00d7tf32: 178 TFLOP/s"} <= set(
        page.texts("#roofline .ceiling title")
    )
    assert "/layer.*/MatMul" in page.texts("#times bdi")


def test_a_wide_graph_fits_its_pane_until_a_node_is_chosen(show, tmp_path):
    names = [f"branch_number_{i}" for i in range(24)]
    nodes = " ".join(f"[{name}] {name} = Relu(x)" for name in names)
    text = f"g (float[4] x) => (float[4] y) {{ {nodes} y = Sum({', '.join(names)}) }}"
    _, page = show("explain", save(parse(text), tmp_path))
    assert page.one("#before svg").rect["width"] <= page.one("#before").rect["width"]
    page.find(names[-1])
    assert page.one("#before .chosen .label").rect["height"] >= 10
    page.one("body").send_keys(ESCAPE)
    assert page.one("#before svg").rect["width"] <= page.one("#before").rect["width"]


def test_the_error_by_layer_leads_to_where_two_models_part(show, tmp_path):
    model = save_layers(tmp_path / "model.onnx")
    other = onnx.load(model)
    other.graph.node[10].op_type = "Sigmoid"
    flags = ["--against", save(other, tmp_path, "other.onnx"), "--device", "cpu"]
    _, page = show("compare", model, *flags, status=1)
    assert len(page.texts("#layer-errors .point")) == 3 * NODES_IN_LAYER
    assert "They part at" in page.texts("#details dt")
    click(page.firefox, page.one("#layer-errors .suspect"))
    assert page.texts("#details h3.name")[0] == "/layer.1/Tanh"


def test_a_benchmark_has_lines_for_a_sweep_and_bars_for_one_size(show, tmp_path):
    save_linear_relu_div(model := tmp_path / "model.onnx", batch="batch")
    words = ["bench", model, "--device", "cpu", "--runs", 2, "--contexts", "1,2"]
    series = ["opfuse, 1 context", "opfuse, 2 contexts"]
    _, page = show(*words, "--sweep", "batch=1,4,16")
    assert page.texts("#latency li") == series
    assert len(page.texts("#throughput .point")) == 6
    assert "batch=16" in page.texts("#latency text")
    _, page = show(*words, "--dim", "batch=1")
    assert page.texts("#throughput span:first-child") == series


def test_a_comparison_marks_the_nodes_that_bisecting_found(opfuse, show, tmp_path):
    text = """g (float[32, 32] x) => (float[32, 32] y) <float three = {3}>
        { [abs] a = Abs(x)  [product] p = MatMul(a, w)  [third] y = Div(p, three) }"""
    model = with_weights(tmp_path / "model.onnx", text, {"w": (32, 32)})
    write_tensors(tmp_path, {"x": normal(32, 32)})
    given = [model, "--device", "cpu", "--inputs", tmp_path]
    opfuse("run", *given, "--outputs", tmp_path, "--no-fuse")
    flags = ["--expected", tmp_path, "--tolerance", "0", "--bisect"]
    _, page = show("compare", *given, *flags, status=1, cwd=tmp_path)
    assert page.texts("#summary .mismatch") == ["mismatch"]
    assert page.texts("#before .culprit .faint") == ["product", "third"]
    assert page.texts("#details code") == ["--disable-rule scale-into-product"]


def test_a_large_model_draws_only_what_is_near(show, tmp_path):
    _, page = show("explain", save_layers(tmp_path / "model.onnx", count=2000 // NODES_IN_LAYER))
    assert "2000 nodes" in page.one("#summary").text
    page.find("/layer.200/Softmax")
    assert page.texts("#before .chosen .faint") == ["/layer.200/Softmax"]
    assert page.is_in_view("#before .chosen")
    assert page.is_in_view("#after .chosen")
    assert page.one("#before .chosen .label").rect["height"] >= 10
    assert len(page.texts("#before .item")) < 700
    assert len(page.texts("#times button")) == 1
    page.find("no such thing")
    assert page.one("#find output").text == "no such node"


def test_names_stay_text_and_nothing_is_fetched(show, tmp_path):
    path = save_layers(tmp_path / "<img src=x>.onnx")
    names = {"/layer.0/Tanh": MARKUP, "x0": "x" + MARKUP, "x3": "y" + MARKUP}
    _, page = show("explain", rename(path, names))
    page.find("onerror")
    assert page.texts("#details h3.name")[0] == MARKUP
    assert page.firefox.title == "<img src=x>.onnx: opfuse explain"
    assert page.texts("img, [src], [href], [onerror]") == []
    assert page.firefox.execute_script("return performance.getEntriesByType('resource')") == []
    assert "default-src 'none'" in (tmp_path / "page.html").read_text()


def test_a_graph_is_drawn_even_if_its_groups_defeat_the_layout(show):
    model = DATA / "traps" / "neutral_operands" / "model.onnx"
    report, page = show("explain", model)
    page.one("#before .item")
    assert len(page.texts("#before .item:not(.port)")) == 7
    assert len(page.texts("#before .group")) == len(report["kernels"])


def test_a_model_with_no_kernel_has_a_page(show, tmp_path):
    model = save(parse("g (float[0, 4] x) => (float[0, 4] y) { y = Relu(x) }"), tmp_path)
    _, page = show("explain", model)
    assert "1 node became 0 kernels" in page.one("#summary").text
    assert page.one("#roofline").text == "No kernel has a matmul or a convolution."
    assert "Click a node" in page.one("#details").text

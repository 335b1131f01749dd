"""An estimate's totals, rows and HTML."""

import importlib.util
import inspect
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_npu
from jax_npu._report.rows import rolled_up
from stablehlo_lowering.program.cost import Row
from tests.compiled_programs import normal
from tests.jax_npu.test_estimate import compiled, half


def rows_of(estimate):
    return str(estimate).split("\n\n")[2].splitlines()[1:]


def test_kinds_and_rows_each_add_up_to_the_whole():
    def model(x, large):
        y = jax.nn.dot_product_attention(x, x, x).reshape(512, 128)
        y = jax.lax.cond(y[0, 0] > 0, lambda: y @ y.T, lambda: jnp.zeros((512, 512), y.dtype))
        return jax.scipy.special.erf(y.astype("f")), -large

    large = jax.ShapeDtypeStruct((2**26,), "f")
    estimate = jax_npu.estimate(compiled(model, half(1, 512, 2, 64), large))
    kinds = estimate.seconds_by_kind
    assert [x for x, seconds in kinds.items() if not seconds] == ["collectives"]
    assert list(kinds) == ["products", "attention", "vector", "memory", "collectives", "host"]
    assert sum(kinds.values()) == estimate.seconds
    milliseconds = sum(float(row.split()[0]) for row in rows_of(estimate))
    assert milliseconds == pytest.approx(1e3 * estimate.seconds, abs=0.005)


def test_a_collective_is_not_lost_in_the_product_that_it_serves():
    mesh = Mesh(jax.devices("npu")[:2], ("x",))
    x = jax.ShapeDtypeStruct((2**16, 1024), "f", sharding=NamedSharding(mesh, P("x")))
    product = jax.jit(lambda x: jnp.einsum("ki,kj", x, x), out_shardings=NamedSharding(mesh, P()))
    estimate = jax_npu.estimate(product.lower(x).compile())
    assert 0 < estimate.exposed_seconds == estimate.seconds_by_kind["collectives"]
    assert estimate.exposed_seconds < estimate.seconds_by_kind["products"]


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(5):
            x = nn.Dense(64)(x)
        return x


def test_layers_roll_up_and_keep_their_librarys_line():
    x = normal(64, 64)
    weights, tree = jax.tree.flatten(jax.eval_shape(Stack().init, jax.random.key(0), x))
    program = compiled(lambda x, *ws: Stack().apply(tree.unflatten(ws), x), x, *weights)
    (row,) = (x for x in rows_of(jax_npu.estimate(program)) if "Dense" in x)
    line = inspect.getsourcelines(Stack)[1] + 4
    wanted = rf"Dense_\*/dot_general \(flax/linear.py:\d+ from test_estimate_report.py:{line}\)"
    assert re.search(wanted + r" \[x5\]$", row)


def test_a_library_that_builds_on_another_is_credited_with_its_own_lines(tmp_path):
    def installed(name, source):
        (path := tmp_path / "site-packages" / name / "code.py").parent.mkdir(parents=True)
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    layers = installed("layers", "def dense(x):\n    return x @ x\n")
    zoo = installed("zoo", "def model(dense, x):\n    x = dense(x)\n    return dense(x)\n")
    rows = rows_of(
        jax_npu.estimate(compiled(lambda x: zoo.model(layers.dense, x), normal(512, 512)))
    )
    found = [re.search(r"\(zoo/code.py:(\d) from test_estimate_report.py", x) for x in rows]
    assert sorted(x[1] for x in found) == ["2", "3"]


def test_a_fusion_is_named_for_its_costliest_line():
    def model(x):
        with jax.named_scope("costly"):
            x = jax.nn.gelu(x)
        with jax.named_scope("cheap"):
            return (x + 1).sum(1)

    (row,) = rows_of(jax_npu.estimate(compiled(model, normal(512, 512))))
    assert "costly/tanh" in row


def test_a_weights_gradient_is_named_as_a_product():
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    rows = rows_of(jax_npu.estimate(compiled(gradient, normal(64, 128), normal(256, 64))))
    assert [" products " in x for x in rows] == ["/dot_general" in x for x in rows]


def labels(*rows):
    return {x.row.label: x.layers for x in rolled_up([Row(x, "vector", 1.0) for x in rows])}


def test_only_numbers_are_rolled_up_while_few_rows_cover_the_time():
    assert labels(
        *(f"f/jvp(h)/{n}/block{n}/Dense_0/log1p (a.py:1)" for n in range(3)),
        *(f"f/transpose(jvp(h))/{n}/block{n}/Dense_0/log1p (a.py:1)" for n in range(3)),
        "f/jvp(h)/0/block0/Dense_0/log1p (a.py:2)",
        "f/jvp(h)/0/block0/Norm_0/log1p (a.py:1)",
    ) == {
        "f/jvp(h)/*/block*/Dense_0/log1p (a.py:1)": 3,
        "f/transpose(jvp(h))/*/block*/Dense_0/log1p (a.py:1)": 3,
        "f/jvp(h)/0/block0/Dense_0/log1p (a.py:2)": 1,
        "f/jvp(h)/0/block0/Norm_0/log1p (a.py:1)": 1,
    }


def test_passes_and_then_scopes_of_one_line_merge_in_a_long_table():
    def rows(lines, names):
        passes = "jvp(m)", "transpose(jvp(m))", "transpose(jvp(m))/checkpoint/rematted_computation"
        return [f"{p}/{x}/exp (a.py:{n})" for n in range(lines) for p in passes for x in names]

    assert labels(*rows(7, "qk")) == {f"m/{x}/exp (a.py:{n})": 1 for n in range(7) for x in "qk"}
    assert labels(*rows(9, "qk")) == {f"m/{{q,k}}/exp (a.py:{n})": 1 for n in range(9)}


def test_minor_lines_merge_by_file_as_a_last_resort():
    rows = [Row(f"m/exp ({'ab'[n % 2]}.py:{n})", "vector", 100.0 - n) for n in range(60)]
    rolled = [x.row for x in rolled_up(rows)]
    assert sum(x.seconds for x in rolled) == sum(x.seconds for x in rows)
    assert [x.label for x in rolled[:2]] == [
        "other lines of a.py: 14, 16, 18, ...",
        "other lines of b.py: 15, 17, 19, ...",
    ]
    assert rolled[2:] == rows[:14]


def test_remarks_of_numbered_layers_are_printed_once():
    def model(x, y):
        for n in range(3):
            with jax.named_scope(f"layer_{n}"):
                x = jax.nn.dot_product_attention(x, x, x)
        with jax.named_scope("layer_3"):
            return x, jax.nn.dot_product_attention(y, y, y)

    text = str(jax_npu.estimate(compiled(model, half(1, 512, 2, 64), half(1, 1024, 2, 64))))
    remarks = [x for x in text.splitlines() if x.startswith("attention of")]
    assert sorted(("layer_*" in x, x.endswith("[3 times]")) for x in remarks) == [(0, 0), (1, 1)]


def test_html_has_bars_and_escapes_the_users_text():
    def model(x):
        with jax.named_scope("<script>a & b</script>"):
            return jnp.tanh(x @ x)

    estimate = jax_npu.estimate(compiled(model, normal(512, 512)))
    page = ElementTree.fromstring(estimate._repr_html_().replace("<br>", "<br/>"))
    assert page.find(".//script") is None and "<script>a & b</script>" in "".join(page.itertext())
    bars = page.findall("table[1]//td/div")
    widths = [float(re.match(r"width:([\d.]+)px", x.get("style"))[1]) for x in bars]
    shares = [x / estimate.seconds for x in estimate.seconds_by_kind.values()]
    assert [x / sum(widths) for x in widths] == pytest.approx(shares, abs=0.01)


def test_a_program_with_no_steps_has_a_report():
    estimate = jax_npu.estimate(compiled(lambda x: x + 1, normal(0)))
    assert estimate.seconds == 0 and "0.000 ms" in str(estimate) + estimate._repr_html_()

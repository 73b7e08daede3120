"""No template runs without end or fills the memory."""

import tracemalloc

import pytest

from localspec.errors import ModelFileError
from localspec.text import render_limits
from localspec.text.sandbox import MAX_CHARACTERS, Program

GIVEN = {"messages": [{"role": "user", "content": "Hi"}]}
BIG = "{% set big = 'x' * 900000 %}"


def repeated(step, start="'ab'"):
    loop = "{% for _ in range(99999) %}" + step + "{% endfor %}"
    return "{% set n = namespace(v=" + start + ") %}" + loop + "{{ n.v }}"


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) + f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set r = range(50000) | list %}{{ r | select('in', r) | list | length }}",
        "{{ ([[1]] * 30000) | sum(start=[0] * 30000) | length }}",
        BIG + "{{ big.strip('y' * 900000 + 'x') }}",
    ],
)
def test_time_is_bounded(source, monkeypatch):
    monkeypatch.setattr(render_limits, "BASE_SECONDS", 0.05)
    with pytest.raises(ModelFileError, match="far more time"):
        Program(source).run(GIVEN)


@pytest.mark.parametrize(
    "source",
    [
        *(
            repeated("{% set n.v = " + doubled + " %}")
            for doubled in (
                "n.v + n.v",
                "n.v ~ n.v",
                "[n.v, n.v]",
                "(n.v, n.v)",
                "{'a': n.v, 'b': n.v}",
                "dict(a=n.v, b=n.v)",
                "'%s%s' % (n.v, n.v)",
                "'{0}{0}'.format(n.v)",
                "[n.v ~ '\\\\'] | string",
                "n.v | tojson",
            )
        ),
        repeated("{% set n.v = n.v * n.v %}", "3"),
        repeated("{% set n.v %}{{ n.v }}{{ n.v }}{% endset %}"),
        BIG + repeated("{% set n.v = namespace(before=n.v, own=big[1:]) %}"),
        BIG + "{% set all %}{% for _ in range(99999) %}{{ big }}{% endfor %}{% endset %}",
        BIG + "{{ big.replace('x', big) }}",
        BIG + "{{ big | replace(new=big, old='x') }}",
        BIG + "{{ big.join(big[:9999]) }}",
        BIG + "{{ range(99999) | join(big) }}",
        BIG + "{{ range(99999) | map('center', 900000) | list }}",
        BIG + "{{ " + " ~ ".join(["big"] * 200) + " }}",
        BIG + "{{ [big] * 1000 }}",
        BIG + "{{ {}.fromkeys(range(999), big) }}",
        BIG + "{{ [(big | safe).upper] * 1000 }}",
        BIG + "{{ [1] | batch(1000, big) | first }}",
        BIG + "{{ range(999) | list | tojson(separators=(big, big)) }}",
        "{% macro f() %}{{ f(varargs, varargs) if varargs | string else '' }}{% endmacro %}{{ f() }}",
        "{{ 'x' | center(999999999) }}",
        "{{ 'x'.ljust(999999999) }}",
        "{{ ('\\n' * 99999) | indent(99999, blank=true) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '%*d' | format(999999999, 1) }}",
        "{{ '{:{}}'.format(1, 999999999) }}",
        "{{ [1] | tojson(indent=999999999) }}",
        "{{ 1 | round(-999999999) }}",
    ],
    ids=lambda source: source[-70:],
)
@pytest.mark.slow
def test_memory_is_bounded(source, monkeypatch):
    monkeypatch.setattr(render_limits, "BASE_SECONDS", 600)
    program = Program(source)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match="far more memory"):
            program.run(GIVEN)
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{{ (1).to_bytes(999999999, 'big') }}", "unsafe"), ("x" * (MAX_CHARACTERS + 1), "the limit is")],
    ids=["method", "length"],
)
def test_what_cannot_be_weighed_is_refused(source, cause):
    with pytest.raises(ModelFileError, match=cause):
        Program(source).run(GIVEN)


def test_text_that_is_built_up_step_by_step_counts_once():
    source = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
        "{% set n.text = n.text + m.content %}"
        "{% set _ = n.seen.append(loop.index) %}{% endfor %}"
        "{% set first = n.seen.pop(0) %}{{ n.text | length }} {{ first }} {{ n.seen | length }}"
    )
    assert Program(source).run({"messages": [{"content": "x" * 1000}] * 500}) == "500000 1 499"

"""The manual's programs run as written and print what it says, and its links lead somewhere."""

import re
from urllib.parse import unquote

import ml_dtypes
import numpy as np
import pytest
from manual import FENCE, ROOT, examples, kernels_in, make_first_programs_file

import gpufs

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "notes").rglob("*.md"))]


@pytest.fixture
def session(tmp_path, monkeypatch, capsys, check_compiles):
    """Run examples as one Python session in an empty folder. Each kernel must pass `gpufs.check`, or run on a GPU."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}

    def run(page, example):
        script = tmp_path / f"{page.stem}_line_{example.line}.py"  # Numba quotes a kernel's source in its errors.
        script.write_text(example.code)
        exec(compile(example.code, script, "exec"), names)
        assert capsys.readouterr().out == example.output, f"{page.name}, line {example.line}"
        for _, name in kernels_in(example.code):
            is_checked = check_compiles.has_passed(names[name]) or f"gpufs.check({name}," in example.code
            assert is_checked or names[name].overloads, f"{page.name} neither launches nor checks {name}"
        return names

    yield run
    for value in names.values():
        if isinstance(value, gpufs.Mount):
            value.close(discard=True)


def test_the_readmes_programs_run_and_the_first_reads_its_file(session, tmp_path):
    data = make_first_programs_file(tmp_path)
    first, *others = examples(ROOT / "README.md")
    assert np.array_equal(session(ROOT / "README.md", first)["out"], data)
    for example in others:
        session(ROOT / "README.md", example)


def run_whole_page(session, name):
    """Run a guide page's examples in order, and return the names that they define. Each output shown is compared."""
    page = ROOT / "notes/guide" / name
    for example in examples(page):
        names = session(page, example)
    assert sum(bool(example.output) for example in examples(page)) == page.read_text("utf-8").count("```text") > 0
    return names


def test_the_tutorial_runs_in_order_and_prints_what_it_shows(session):
    assert run_whole_page(session, "tutorial.md")["fs"].closed


def test_the_pytorch_page_runs_in_order_and_prints_what_it_shows(session, torch):
    assert run_whole_page(session, "pytorch.md")["fs"].closed


@pytest.mark.parametrize("page", ["tokens.md", "shards.md", "serving.md"])
def test_a_page_on_arrays_prints_what_it_shows(session, page):
    assert run_whole_page(session, page)["fs"].closed


def test_the_page_on_file_formats_prints_what_it_shows(session):
    assert run_whole_page(session, "file-formats.md")["fs"].closed


def test_the_integrity_example_prints_what_it_shows(session):
    run_whole_page(session, "protecting-data.md")


def test_the_kernels_page_checks_a_kernel_and_widens_short_floats_as_ml_dtypes_does(session, fs, tmp_path):
    page = ROOT / "notes/guide/kernels.md"
    checking, widening, *_ = examples(page)
    session(page, checking)
    names = session(page, widening)
    brains = np.r_[0 : 1 << 16 : 263, 0x7F80, 0xFF80, 0x8000, 0x7FC0, 1, 0xFFFF].astype(np.uint16)
    for name, values in [
        ("widen_bfloat16", brains.view(ml_dtypes.bfloat16)),
        ("widen_fp8", np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)),
    ]:
        rows = values.reshape(-1, names["WIDTH"])
        rows.tofile(tmp_path / name)
        ids, out = np.random.default_rng(0).permutation(len(rows)), np.zeros(rows.shape, np.float32)
        with fs.array(name, dtype=rows.dtype, shape=rows.shape) as table:
            fs.launch(names[name], 3, 32, fs, table, ids, out)
        assert out.tobytes() == rows[ids].astype(np.float32).tobytes()


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings, numbering those that repeat."""
    headings = re.findall(r"^#+ +(.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    plain = [re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{count}" if (count := plain[:i].count(name)) else name for i, name in enumerate(plain)}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for link in re.findall(r"\]\(([^)\s]+)", prose):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
                yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert list(broken_links(page)) == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_a_broken_link_is_noticed_and_code_is_no_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `call`, twice\n# A `call`, twice\n```sh\n# Comment\nkernel[1, 32](fs)\n```\n`kernel[1, 32](fs)`\n"
        "[a](#a-call-twice) [`b`](page.md#a-call-twice-1) [c](https://example.org) [d](#comment) [e](gone.md)\n"
    )
    assert list(broken_links(page)) == ["#comment", "gone.md"]

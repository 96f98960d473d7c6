import base64
import html
import io
import json
import re
import shutil
from functools import partial

import jax
import matplotlib
import numpy as np
import pytest
from scipy.special import softmax

import attn_jax

SOURCE, TARGET = "The child sees a dog.", "Das Kind sieht einen Hund."
AWKWARD = ["</script><script>window.hacked = 1</script>", "<img src=x onerror=window.hacked=1>", r"$\frac$", "<!--"]
AWKWARD += ["&amp;\"'", "@DATA@", "_$5 and $6"]


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run)


@pytest.fixture(scope="module")
def awkward():
    """Two layers of five heads, with tokens that a page or a plot might take for markup."""
    rng, sizes = np.random.default_rng(0), [(7, 7), (3, 3), (3, 7)]
    weights = [rng.dirichlet(np.ones(k), (2, 5, q)) for q, k in sizes]
    return attn_jax.AttentionMaps(AWKWARD, AWKWARD[:3], *weights, model_name=AWKWARD[0])


def test_the_maps_are_the_models_own_weights(translator):
    maps, tokenizer, params = (
        attn_jax.attention_maps(translator, SOURCE, TARGET),
        translator.tokenizer,
        translator.params,
    )
    assert "".join(maps.source_tokens) == f" {SOURCE}</s>".replace(" ", "▁")
    assert "".join(maps.target_tokens) == f" {TARGET}</s>".replace(" ", "▁")
    sources, targets = len(maps.source_tokens), len(maps.target_tokens)
    assert (maps.cross.shape, maps.decoder.shape) == ((1, 2, targets, sources), (1, 2, targets, targets))
    for weights in (maps.encoder, maps.decoder, maps.cross):
        np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)
    assert not np.triu(maps.decoder, 1).any()
    assert maps.labelled("decoder")[2] == ["<start>", *maps.target_tokens[:-1]]

    ids, dense = (
        [*tokenizer.encode([SOURCE])[0], tokenizer.eos_id],
        params["encoder"]["layers_0"]["self_attention"]["qkv"],
    )
    x = 4 * np.asarray(params["embedding"])[ids] + np.asarray(attn_jax.sinusoids(sources, 16))
    q0, q1, k0, k1, *_ = np.hsplit(x @ jax.device_get(dense["kernel"]) + jax.device_get(dense["bias"]), 6)
    np.testing.assert_allclose(maps.encoder[0], softmax(np.stack([q0 @ k0.T, q1 @ k1.T]) / 8**0.5, axis=-1), atol=1e-5)


def test_the_default_target_is_the_translation(translator):
    tokens = attn_jax.attention_maps(translator, SOURCE).target_tokens
    assert translator.tokenizer.decode(list(map(translator.tokenizer.pieces.index, tokens))) == translator.translate(
        SOURCE
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--source", " "], "the source should be one sentence"),
        (["--source", "dog " * 300], "tokens, and at most 256"),
        (["--source", "M\udce4dchen"], "not valid Unicode"),
        (["--source", "A dog.", "--output", "missing/a.html"], "its folder is missing"),
    ],
)
def test_the_command_refuses_what_it_cannot_show(words, message, finished_run, cli, tmp_path):
    status, _, log = cli("attention", finished_run, *words)
    assert (status, message in log, list(tmp_path.iterdir())) == (2, True, [])


def stored_in(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def test_the_command_saves_the_weights_in_one_file_that_asks_for_no_other(translator, finished_run, cli, tmp_path):
    assert cli("attention", finished_run, "--source", SOURCE, "--target", TARGET)[0] == 0
    page, maps = (tmp_path / "attention.html").read_text("utf-8"), attn_jax.attention_maps(translator, SOURCE, TARGET)
    assert not re.search(r"https?:|src=|href=|url\(|import", re.sub('"bytes": ".*?"', "", page))
    cross = stored_in(page)["cross"]
    assert (stored_in(page)["model"], cross["keys"]["words"]) == (
        "run",
        ["The", "child", "sees", "a", "dog", ".", "</s>"],
    )
    weights = np.frombuffer(base64.b64decode(cross["bytes"]), np.uint8).reshape(cross["shape"]) / 255
    np.testing.assert_allclose(weights, maps.cross, atol=0.002)


def test_the_command_says_when_a_model_gets_no_prompt(published, cli, tmp_path):
    for words, is_said in (([], True), (["--target-lang", "de"], False)):
        status, _, log = cli("attention", published("t5"), "--source", SOURCE, "--target", TARGET, *words)
        notes = " ".join(stored_in((tmp_path / "attention.html").read_text("utf-8"))["notes"])
        assert (status, "no prompt" in log, "--target-lang" in log, "no prompt" in notes) == (0, *[is_said] * 3), log


def test_tokens_stay_text_in_the_page_and_in_a_notebook(awkward):
    page = awkward.html()
    assert stored_in(page)["encoder"]["keys"]["pieces"] == AWKWARD
    assert stored_in(page)["model"] == AWKWARD[0]
    assert (page.count("<script"), "<img" in page, "<!--" in page) == (2, False, False)
    assert html.unescape(re.fullmatch('<iframe [^<>]*srcdoc="([^"<>]*)"></iframe>', awkward._repr_html_())[1]) == page


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ("<start> ▁Ge b ä ude , ▁ 4 2 </s>", "<start> Gebäude , 42 </s>"),
        ("▁( zwei - mal ) ▁M <0xC3> <0xA4> d chen", "( zwei - mal ) Mädchen"),
        ("▁ 我们 喜欢 JAX 。", "我们 喜欢 JAX 。"),
    ],
)
def test_the_view_joins_pieces_into_words(pieces, words):
    count = len(pieces.split())
    page = attn_jax.AttentionMaps(*[pieces.split()] * 2, *[np.ones((1, 1, count, count))] * 3).html()
    assert stored_in(page)["encoder"]["keys"]["words"] == words.split()


def drawn_text(figure):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file := io.StringIO(), format="svg")
    return set(map(html.unescape, re.findall("<text[^>]*>([^<]*)</text>", file.getvalue())))


def test_tokens_and_labels_stay_text_in_plots(awkward, finished_run):
    assert drawn_text(attn_jax.plot_attention(awkward)) >= set(AWKWARD)
    runs = dict.fromkeys(AWKWARD, attn_jax.History.read(finished_run))
    assert drawn_text(attn_jax.plot_history(runs)) >= {*AWKWARD, "loss", "valid_loss", "valid_bleu"}


def test_plots_show_what_was_asked_for(awkward, finished_run):
    np.testing.assert_array_equal(
        [axes.images[0].get_array() for axes in attn_jax.plot_attention(awkward).axes[:5]], awkward.cross[1]
    )
    one = attn_jax.plot_attention(awkward, "decoder", layer=0, head=3)
    np.testing.assert_array_equal(one.axes[0].images[0].get_array(), awkward.decoder[0, 3])
    assert one._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(attn_jax.UserError, match=r"no layer 2\. Choose one from 0 to 1"):
        attn_jax.plot_attention(awkward, layer=2)

    np.testing.assert_allclose(
        attn_jax.plot_positions(9, 4).axes[0].images[0].get_array()[:, 0], np.sin(range(9)), atol=1e-6
    )
    steps, rates = attn_jax.plot_schedule(attn_jax.load_config("base")).axes[0].lines[0].get_data()
    assert (steps[np.argmax(rates)], steps[-1], np.max(rates)) == (4000, 100_000, pytest.approx((512 * 4000) ** -0.5))
    history = attn_jax.History.read(finished_run)
    np.testing.assert_array_equal(
        attn_jax.plot_history(history, "nll").axes[0].lines[0].get_data(), history.curve("nll")
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.parametrize("inline", [False, True])
def test_the_view_in_a_browser(awkward, inline, tmp_path):
    from playwright.sync_api import sync_playwright

    path, requests, errors = tmp_path / "view.html", [], []
    path.write_text(awkward._repr_html_() if inline else awkward.html(), "utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        view = page.frames[-1]

        def percentages(side):
            return [float(text[:-1] or 0) for text in view.locator(f"#{side} small").all_text_contents()]

        def ink():
            pixels = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.reduce((a, b) => a + b)"
            return view.locator("#lines").evaluate(pixels)

        assert view.locator("h1").text_content() == f"Attention of {AWKWARD[0]}"
        assert view.locator("#heads canvas").count() == 6
        view.select_option("#unit", "pieces")
        assert view.locator("#keys bdi").all_text_contents() == AWKWARD
        all_lines = ink()
        view.locator("#queries li").nth(2).hover()
        np.testing.assert_allclose(percentages("keys"), 100 * awkward.cross[1, :, 2].mean(0), atol=0.71)
        assert 0 < ink() < 0.6 * all_lines
        page.screenshot(path=tmp_path / "cross.png")

        for name, value in {"kind": "encoder", "layer": "0"}.items():
            view.select_option(f"#{name}", value)
        view.get_by_role("button", name="head 3").click()
        view.locator("#keys li").nth(4).focus()
        np.testing.assert_allclose(percentages("queries"), 100 * awkward.encoder[0, 3, :, 4], atol=0.71)
        assert view.evaluate("window.hacked") is None
        assert (requests, errors) == ([path.as_uri()], [])

        pieces, weights = ["▁Ge", "bäude", "▁steht"], awkward.decoder
        path.write_text(attn_jax.AttentionMaps(pieces, pieces, weights, weights, weights).html(), "utf-8")
        page.reload()
        view = page.frames[0]
        view.locator("#queries li").first.hover()
        from_first_word = 100 * weights[1, :, :2].mean((0, 1))
        np.testing.assert_allclose(percentages("keys"), [from_first_word[:2].sum(), from_first_word[2]], atol=1)


def test_remat_hides_no_weights_from_the_maps_or_from_the_placing_of_tags(translator, finished_run):
    thrifty = attn_jax.load(finished_run, model=partial(attn_jax.Transformer, remat=True))
    assert thrifty.model.remat
    maps, expected = (attn_jax.attention_maps(x, SOURCE, TARGET) for x in (thrifty, translator))
    for kind in ("encoder", "decoder", "cross"):
        np.testing.assert_array_equal(getattr(maps, kind), getattr(expected, kind))
    ids = translator.tokenizer.encode([SOURCE]), translator.tokenizer.encode([TARGET], "target")
    [weights] = thrifty.engine.attention(thrifty.config.decode, *ids)
    np.testing.assert_allclose(weights, expected.cross[0].mean(0)[:-1], atol=1e-5)

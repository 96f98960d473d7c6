"""Any usual code finds a published model's language. ISO 639's tables are the judge."""

import json
import shutil

import iso639
import pytest
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

import attn_jax
from attn_jax.errors import UserError
from attn_jax.interop.families.m2m100 import _M2M100_LANGUAGES
from attn_jax.serving.directions import Directions
from attn_jax.text.framing import matching
from tests.published import change_json

NLLB, M2M100 = FAIRSEQ_LANGUAGE_CODES, _M2M100_LANGUAGES.split()


def two_letters_for(code):
    """Its own code of two letters, and its macrolanguage's."""
    language = iso639.Lang(code.partition("_")[0])
    return {x.pt1 for x in (language, language.macro()) if x and x.pt1}


def test_each_two_letter_code_finds_one_of_its_languages_in_nllb():
    known = {code: two_letters_for(code) for code in NLLB if code != "ajp_Arab"}  # which ISO has withdrawn
    wanted = set().union(*known.values()) - {"sh"}
    assert len(wanted) > 120
    assert [code for code in wanted if code not in known.get(matching(code, NLLB), ())] == []


def test_each_three_letter_code_finds_its_language_in_m2m100():
    codes = [code for code in M2M100 if len(code) == 2 and code != "ns"]  # its own code for Northern Sotho
    assert [matching(iso639.Lang(code).pt3, M2M100) for code in codes] == codes


@pytest.mark.parametrize(
    ("wanted", "codes", "expected"),
    [
        *[(x, NLLB, y) for x, y in {"tl": "tgl_Latn", "no": "nob_Latn", "nn": "nno_Latn", "iw": "heb_Hebr"}.items()],
        *[(x, NLLB, y) for x, y in {"tw": "twi_Latn", "ak": "aka_Latn", "fa": "pes_Arab", "fa-AF": "prs_Arab"}.items()],
        *[(x, NLLB, y) for x, y in {"ar": "arb_Arab", "ms": "zsm_Latn", "ks-Deva": "kas_Deva"}.items()],
        *[(x, M2M100, y) for x, y in {"nb": "no", "fil": "tl", "nso": "ns", "nn": None, "yue": None}.items()],
        *[(x, ["pob", "por"], y) for x, y in {"pt-BR": "pob", "pob": "pob", "pt": "por", "pt-PT": "por"}.items()],
        *[(x, ["pt_br", "pt_PT", "pt"], y) for x, y in {"pt-BR": "pt_br", "por": "pt", "pt-AO": "pt"}.items()],
        *[(x, ["cmn", "cmn_Hant", "cmn_Hans", "yue"], y) for x, y in {"zh": "cmn_Hans", "zh-TW": "cmn_Hant"}.items()],
        ("vi", ["vie_Hani", "vie"], "vie"),
    ],
)
def test_aliases_and_varieties(wanted, codes, expected):
    assert matching(wanted, codes) == expected


@pytest.fixture
def opus(marian, tmp_path):
    """The tiny Marian, with other languages and with these two tags or none."""

    def copy(source_lang, target_lang, tags=("", "")):
        folder = shutil.copytree(marian, tmp_path / "opus")
        change_json(folder / "tokenizer_config.json", source_lang=source_lang, target_lang=target_lang)
        ids = json.loads((folder / "vocab.json").read_text())
        for old, new in zip((">>de<<", ">>fr<<"), tags, strict=True):
            ids[f">>{new}<<" if new else old[2:]] = ids.pop(old)
        (folder / "vocab.json").write_text(json.dumps(ids))
        return folder

    return copy


def tag_read(translator):
    return translator.tokenizer.pieces[translator.pass_at("A dog.")[0][0]]


@pytest.mark.parametrize("group", ["mul", "ROMANCE", "roa", "zle", "sh", "en_el_es_fi", "de+fr"])
def test_a_model_of_a_group_of_languages_takes_any_source(opus, group):
    folder = opus(group, "eng")
    translator = attn_jax.load(folder, "runtime.engine=ctranslate2", source_lang="fr", target_lang="en")
    assert translator.translate("A dog.", max_length=5) == translator.translate(
        "A dog.", max_length=5, source_lang="es"
    )
    with pytest.raises(UserError, match="does not translate into de"):
        attn_jax.load(folder, target_lang="de")
    if "+" not in group:
        assert Directions({"opus": attn_jax.load(folder)}).find("fr", "en").model == "opus"


def test_a_model_of_one_language_refuses_another(opus):
    with pytest.raises(UserError, match="It translates zh to en"):
        attn_jax.load(opus("zho", "eng"), source_lang="fr", target_lang="en")


@pytest.mark.parametrize(
    ("languages", "tags", "asked", "expected"),
    [
        (("en", "pt"), ("pob", "por"), (None, "pt-BR"), ">>pob<<"),
        (("en", "pt"), ("pob", "por"), (None, "pob"), ">>pob<<"),
        (("en", "pt"), ("pob", "por"), (None, None), ">>por<<"),
        (("eng", "zho"), ("cjy_Hans", "cmn_Hans"), ("en", "cjy"), ">>cjy_Hans<<"),
        (("gem", "gem"), ("deu", "nld"), ("sv", "nl"), ">>nld<<"),
    ],
)
def test_the_tag_is_that_of_the_variety_asked_for(opus, languages, tags, asked, expected):
    words = "runtime.engine=ctranslate2", "decode.max_length=5"
    assert (
        tag_read(attn_jax.load(opus(*languages, tags), *words, source_lang=asked[0], target_lang=asked[1])) == expected
    )


def test_a_model_of_rare_languages_needs_a_tag_as_any_other_does(opus):
    translator = attn_jax.load(opus("eng", "bnt", ("toi", "kwy")), "runtime.engine=ctranslate2")
    with pytest.raises(UserError, match="no language tag"):
        translator.translate("A dog.", max_length=5)

"""Special and added tokens of published tokenizers, judged by transformers."""

import json
import random
import shutil

import pytest
import tokenizers
import transformers

from attn_jax.errors import UserError
from attn_jax.interop.opening import open_model
from attn_jax.interop.published import FAMILIES
from attn_jax.interop.their_files import Theirs
from attn_jax.text.adding_characters import with_characters
from tests.published import change_json


def tokenizer_in(folder):
    theirs = Theirs(folder)
    return FAMILIES[theirs["model_type"]].tokenizer(theirs).framed("en", "de", plain=True)


@pytest.fixture
def copy_of(published, marian, tmp_path):
    """Of a tiny model. An `older` one has only the files from before tokenizer.json."""

    def copy(name, older=False):
        folder = shutil.copytree(marian if name == "marian" else published(name), tmp_path / name)
        if older and name == "bart":
            model = json.loads((folder / "tokenizer.json").read_text())["model"]
            (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
            merges = "".join(f"{a} {b}\n" for a, b in model["merges"])
            (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
        if older:
            (folder / "tokenizer.json").unlink()
        return folder

    return copy


def assert_same_ids(folder, texts):
    ours, theirs = tokenizer_in(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [[*ids, ours.eos_id] for ids in ours.encode(texts)] == theirs(texts)["input_ids"]
    return ours


@pytest.mark.parametrize(
    ("name", "older"), [("t5", False), ("t5", True), ("bart", False), ("bart", True), ("nllb", False)]
)
def test_control_tokens_in_users_text_stay_text(copy_of, name, older):
    words, rng = ["<s>", "</s>", "<pad>", "<unk>", "deu_Latn", "Hund", "a</s>b"], random.Random(0)
    tokenizer = tokenizer_in(copy_of(name, older))
    if name != "bart":  # whose bytes spell anything
        tokenizer = with_characters(tokenizer, sorted(set("".join(words)))).framed("en", "de", plain=True)
    for text in (" ".join(rng.choices(words, k=5)) for _ in range(30)):
        [ids] = tokenizer.encode([text], "target")
        assert (tokenizer.eos_id in ids, tokenizer.decode([*ids, tokenizer.eos_id])) == (False, text)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("name", "text"), [("t5", "<extra_id_0> child <extra_id_1> a <extra_id_3>."), ("bart", "The <mask> sees a <mask>.")]
)
def test_sentinels_and_masks_are_tokens_and_come_back(copy_of, name, text, older):
    folder = copy_of(name, older)
    if name == "bart":  # as the real ones have it
        mask = {"content": "<mask>", "lstrip": True, "special": True, "normalized": False}
        index = transformers.AutoTokenizer.from_pretrained(folder).mask_token_id
        change_json(folder / "tokenizer_config.json", added_tokens_decoder={index: mask})
    elif not older:  # as Flan-T5 has it
        change_json(folder / "tokenizer.json", pre_tokenizer={"type": "Metaspace", "replacement": "▁"})
    ours = assert_same_ids(folder, [text])
    assert ours.decode(ours.encode([text])[0]).replace(" .", ".") == text


@pytest.mark.parametrize("place", ["added_tokens.json", "tokenizer_config.json"])
@pytest.mark.parametrize(("name", "older"), [("t5", True), ("bart", True), ("bart", False), ("marian", False)])
def test_added_tokens_are_read_wherever_they_are_listed(copy_of, name, older, place):
    folder = copy_of(name, older)
    before = transformers.AutoTokenizer.from_pretrained(folder)
    index, settings = len(before), json.loads((folder / "tokenizer_config.json").read_text())
    listed = {at: token.__getstate__() for at, token in before.added_tokens_decoder.items()}
    listed[index] = {"content": "<sep>", "special": False}
    settings.pop("added_tokens_decoder", None)
    if place == "added_tokens.json":
        (folder / place).write_text(json.dumps({token["content"]: at for at, token in listed.items()}))
    else:
        settings["added_tokens_decoder"] = listed
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    change_json(folder / "config.json", vocab_size=index + 1)
    texts = ["The child <sep> a dog", "The<sep>child", "The child"]
    ours = tokenizer_in(folder)
    for text, ids in zip(texts, ours.encode(texts), strict=True):
        assert (index in ids, "<sep>" in ours.decode(ids)) == ("<sep>" in text,) * 2
    assert_same_ids(folder, texts)


def test_a_space_is_put_before_the_text_if_the_settings_ask(copy_of):
    change_json((folder := copy_of("bart")) / "tokenizer_config.json", add_prefix_space=True)
    assert_same_ids(folder, ["child sees"])


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("nllb", "tokenizer_config.json", {"legacy_behaviour": True}, "has legacy_behaviour, which attn-jax does not"),
        ("marian", "tokenizer_config.json", {"sp_model_kwargs": {"enable_sampling": True}}, "has sp_model_kwargs"),
        ("t5", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "runs no code that comes with a model"),
        ("t5", "adapter_config.json", {"peft_type": "LORA"}, "describes an adapter"),
        ("t5", "added_tokens.json", {"<sep>": None}, "lists a token without its id"),
        ("t5", "tokenizer.json", {"model": {"type": "OfTomorrow"}}, r"tokenizers [\d.]+ cannot read .*tokenizer.json"),
    ],
)
def test_what_the_files_ask_for_and_we_lack_is_refused_and_not_called_damaged(copy_of, name, file, change, message):
    path = copy_of(name) / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    with pytest.raises(UserError, match=message) as refusal:
        open_model(path.parent)
    assert "is damaged" not in str(refusal.value)


def test_a_tokenizer_that_frames_text_otherwise_than_its_family_is_refused(copy_of):
    change_json((folder := copy_of("bart")) / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tokenizer_in(folder)
    change_json(folder / "tokenizer.json", post_processor=None)
    with pytest.raises(UserError, match="puts other special tokens around a text"):
        tokenizer_in(folder)


@pytest.mark.parametrize("older", [False, True])
def test_a_library_of_another_major_version_is_blamed_and_not_the_file(copy_of, monkeypatch, older):
    folder = copy_of("bart", older)
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(UserError, match=r"cannot use tokenizers 1\.0\.1\. Run pip install"):
        tokenizer_in(folder)


def test_a_torn_file_is_called_damaged(copy_of):
    (path := copy_of("t5") / "tokenizer.json").write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"tokenizer\.json is damaged"):
        tokenizer_in(path.parent)

"""The text handling, around engines whose every answer is known."""

import random
import re
import unicodedata
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from attn_jax import load_tokenizer
from attn_jax.errors import UserError
from attn_jax.text.languages import sentence_ends
from attn_jax.translation.engines.engine import Hypothesis
from attn_jax.translation.sentences.glossary import Glossary
from attn_jax.translation.sentences.numbers import changed_numbers
from attn_jax.translation.sentences.spans import protected_texts
from tests.helpers import ROOT, write_lines
from tests.translation.scripted import WORDS, Dictionary, Script, handled, small_tokenizer

PLACEHOLDERS = [
    *(
        "%s",
        "%d",
        "%1$s",
        "%(name)s",
        "%.2f",
        "%@",
        "%1",
        "{}",
        "{0}",
        "{name}",
        "{{ user.name }}",
        "${HOME}",
        "%{count}",
    ),
    *(
        "{n, plural, one {# dog} other {# dogs}}",
        "$USER",
        "%PATH%",
        "`ls -l`",
        "@anna",
        "&nbsp;",
        "<code>a <b>b</b></code>",
    ),
    *(
        "https://example.org/a?b=1&c=2#d",
        "www.example.org",
        "example.org/a_(b)",
        "anna.b+c@example.co.uk",
        "/usr/bin/env",
    ),
]
EMOJI = ["😀", "👩‍👩‍👧", "👍🏽", "🇩🇪", "❤️", "3️⃣"]


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer()


class Vandal:
    """Writes random bits of its source and of markup, with random scores."""

    positions = 512

    def __init__(self, tokenizer, seed):
        self.tokenizer, self.dice = tokenizer, random.Random(seed)

    def search(self, decode, n, sources, names, forced):
        bits = [
            *PLACEHOLDERS,
            *EMOJI,
            *"<>{}%[]/.-s@&`\\ ",
            "</b>",
            "<i>",
            "<b",
            "Tom",
            "Max",
            "X",
            "7",
            "Hund",
            "字",
            " ",
        ]

        def text(source):
            return "".join(self.dice.choices(bits + self.tokenizer.decode(source).split(), k=self.dice.randint(1, 12)))

        return [[Hypothesis(self.tokenizer.encode_one(text(x)) or [70], -1.0) for _ in range(2)] for x in sources]

    def attention(self, decode, sources, targets):
        dice = np.random.default_rng(self.dice.getrandbits(32))
        return [dice.dirichlet([0.2] * len(a), len(b)) for a, b in zip(sources, targets, strict=True)]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "The child sees a dog.  A cat runs!\tThe dog runs.",
            "Das Kind sieht ein Hund.  Ein Katze rennt!\tDas Hund rennt.",
        ),
        (" A dog\r\n\r\n  - a cat\n1. A car ", " Ein Hund\r\n\r\n  - Ein Katze\n1. Ein Auto "),
        ('"A dog runs. A cat runs."', '"Ein Hund rennt. Ein Katze rennt."'),
        ("A DOG SEES {name} AND NASA. A cat runs.", "EIN HUND SIEHT {name} UND NASA. Ein Katze rennt."),
        ("The <b>child</b> sees a <a href='x>y'>dog</a>.", "Das <b>Kind</b> sieht ein <a href='x>y'>Hund</a>."),
        ("A <b>red</b> <i>car</i> runs.", "Ein <i>Auto</i> <b>rot</b> rennt."),
        ("The <b>child sees <i>a red car</i></b>!", "Das <b>Kind sieht <i>ein Auto rot</i></b>!"),
        ("<b>A red car</b>.", "<b>Ein Auto rot</b>."),
        ("<i>A dog runs. The cat</i> runs.", "<i>Ein Hund rennt. Das Katze</i> rennt."),
        ("<p>A dog<br/>a cat</p>", "<p>Ein Hund<br/>Ein Katze</p>"),
        ("{\\an8}The dog 😀😀 sees a cat 👍🏽", "{\\an8}Das Hund 😀😀 sieht ein Katze 👍🏽"),
        ("See [the dog](https://example.org/a).", "Siehe [das Hund](https://example.org/a)."),
        ("A red {thing} sees %d.", "Ein {thing} rot sieht %d."),
        ("The <b>{name}</b> has {width}px.", "Das <b>{name}</b> hat {width}px."),
        ("See https://example.org/a?b=1. A dog runs.", "Siehe https://example.org/a?b=1. Ein Hund rennt."),
        ("\tA dog\t12\ta cat.......... 7\n", "\tEin Hund\t12\tEin Katze.......... 7\n"),
        ("  --red     the dog runs", "  --red     Das Hund rennt"),
        ("[the dog runs]", "[Das Hund rennt]"),
        ("<i>\u266a A dog runs \u266a</i>", "<i>\u266a Ein Hund rennt \u266a</i>"),
        ("A dog &amp; a cat see [X17X].", "Ein Hund &amp; ein Katze siehe [X17X]."),
        ('A dog sees ``a "red" car`` and :ref:`the-cat`.', 'Ein Hund sieht ``a "red" car`` und :ref:`the-cat`.'),
        ("See `the dog <https://example.org>`_.", "Siehe `das Hund <https://example.org>`_."),
        ("A dog runs. Доброе утро! A cat sees 欢迎光临.", "Ein Hund rennt. Доброе утро! Ein Katze sieht 欢迎光临."),
        ("The dog sees <host>.", "Das Hund sieht <host>."),
    ],
)
def test_what_is_kept_stands_in_its_place(tokenizer, source, expected):
    assert handled(Dictionary(tokenizer), [source]) == [expected]


def test_a_placeholder_takes_the_place_of_whatever_a_model_wrote_for_it(tokenizer):
    sources = ["{name} sees a dog.", "The child sees a red %s!"]
    assert handled(Dictionary(tokenizer, copies=False), sources) == [
        "{name} sieht ein Hund.",
        "Das Kind sieht ein %s rot!",
    ]


def test_unnumbered_placeholders_keep_their_order_and_numbered_ones_need_not(tokenizer):
    class Backwards(Dictionary):
        def words(self, ids):
            return " ".join(reversed(super().words(ids).split()))

    assert handled(Backwards(tokenizer), ["%s sees %d", "%1$s sees %2$d"]) == ["%s sieht %d", "%2$d sieht %1$s"]


def test_nothing_to_translate_is_copied_and_never_searched(tokenizer):
    lines = ["2024", "---", "3.14", "https://example.org/a?b=1", "00:00:01,000 --> 00:00:02,500 align:start", "WEBVTT"]
    lines += ["😀 👍🏽", "{a}: %s", "$5.00 (12%)", "<b></b>", "2024-05-01T10:00:00Z", "a@example.org", ""]
    assert handled(model := Dictionary(tokenizer, copies=False), lines) == lines
    assert model.seen == []


@pytest.mark.parametrize(
    "text",
    [
        "50% off",
        "a 5%ige Lösung",
        "it`s Tom`s",
        "3 < 4 and 5 > 2",
        "$5",
        "&quot;Hi&quot;",
        "z.B. so",
        "if x<y then stop, if y>2",
        "a<b or c=1 and d>2",
    ],
)
def test_prose_is_not_taken_for_markup(text):
    assert protected_texts(text) == []


def test_an_english_heading_loses_its_capitals_but_names_keep_theirs(tokenizer):
    untouched = ["Tom and Max see Zorblat", "Das Kind und das Auto und ein Hund", "The child Sees a Dog", "A Child"]
    handled(model := Dictionary(tokenizer), ["The Child Sees a Red Car and Tom", *untouched])
    assert model.seen[:5] == ["The child sees a red car and Tom", *untouched]
    handled(model := Dictionary(tokenizer), ["The Child Sees a Dog"], languages=("de", "en"))
    assert model.seen == ["The Child Sees a Dog"]


def test_each_part_can_be_turned_off(tokenizer):
    source = "A DOG RUNS. A <b>CAT</b> RUNS."
    for settings, lines, seen in [
        ({}, [source, "42"], ["A dog runs.", "A cat runs."]),
        ({"split_sentences": False, "recase": False}, [source], ["A DOG RUNS. A CAT RUNS."]),
        ({"keep_markup": False}, ["A <b>cat</b>"], ["A <b>cat</b>"]),
        ({"copy_wordless": False}, ["42"], ["42"]),
        ({"plain": True}, [source, "- 42"], [source, "- 42"]),
    ]:
        handled(model := Dictionary(tokenizer), lines, **settings)
        assert model.seen == seen


def random_markup(dice, depth=0):
    """A text, and what must stand in its translation."""
    parts, kept = [], []
    for _ in range(dice.randint(1, 7)):
        kind = dice.random()
        if kind < 0.2 and depth < 3:
            name, (inner, inside) = dice.choice(["b", "i", "em", "span"]), random_markup(dice, depth + 1)
            opening = dice.choice([f"<{name}>", f'<{name} id="x">'])
            parts.append(f"{opening}{inner}</{name}>")
            kept += [opening, f"</{name}>", *inside]
        elif kind < 0.45:
            parts.append(dice.choice(dice.choice([PLACEHOLDERS, EMOJI, ["<br/>", '<img src="a.png"/>']])))
            kept.append(parts[-1])
        else:
            parts.append(
                dice.choice([*WORDS, "The", "42", "字", "DOG"]) + dice.choice(["", "", "", ".", ",", "!", "\n"])
            )
    return " ".join(parts), kept


def assert_guarantees(source, kept, translation):
    """Counted by plain string search and by an XML parser, not by our own patterns."""
    for text in set(kept):
        assert translation.count(text) == source.count(text), (source, translation)
    tags = re.findall(r"</?(?:b|i|em|span|code)\b[^<>]*>", translation)
    if any("<" in text for text in kept):
        ElementTree.fromstring(f"<all>{''.join(tags)}</all>")


@pytest.mark.parametrize("seed", range(8))
def test_the_guarantees_hold_whatever_a_model_writes(tokenizer, seed):
    dice = random.Random(seed)
    cases = [random_markup(dice) for _ in range(60)]
    settings = {"split_above": dice.choice([6, 200]), "split_sentences": seed % 2 == 0, "warn": False}
    languages = dice.choice([("en", "de"), ("en", "zh")])
    found = handled(Vandal(tokenizer, seed), [text for text, _ in cases], {"cat": "Mieze"}, 2, languages, **settings)
    for index, translation in enumerate(found):
        source, kept = cases[index // 2]
        assert_guarantees(source, kept, translation)
        assert translation.lower().count("mieze") == len(re.findall(r"\bcat\b", source))
        assert translation.count("\n") == source.count("\n")


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_guarantees_hold_with_a_barely_trained_model(finished_run, is_imported):
    import attn_jax

    dice = random.Random(0)
    cases = [random_markup(dice) for _ in range(25)]
    translator = attn_jax.load(ROOT / "tests/released/imported" if is_imported else finished_run)
    found = translator.translate([text for text, _ in cases], glossary={"cat": "Mieze"})
    for (source, kept), translation in zip(cases, found, strict=True):
        assert_guarantees(source, kept, translation)
        assert translation.lower().count("mieze") == len(re.findall(r"\bcat\b", source))


@pytest.mark.parametrize("seed", range(10))
def test_cutting_loses_nothing_and_keeps_to_the_limit(tokenizer, seed):
    dice, model = random.Random(seed), Dictionary(tokenizer)
    text = "".join(dice.choices(["Zo", " zog", ". ", "? ", " Mr. ", "x" * 30, " ", ",", "42"], k=dice.randint(1, 200)))
    [found] = handled(model, [text], split_above=(limit := dice.randint(4, 30)))
    assert all(len(ids) <= limit for ids in tokenizer.encode(model.seen))
    assert found.replace(" ", "").lower() == text.replace(" ", "").lower()


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Smith met J. Doe, e.g. at noon. ", '"Why?" he asked. ', "Nobody knew!"]),
        ("en", ["It costs 3.50 a day. ", "really?  ", '"Go now. ', 'Run." ', "Yahoo!Mail is up."]),
        ("de", ["Am 3. Mai kam er z. B. heim. ", "„Gut so.“ ", "Ja."]),
        ("zh", ["他说：“你好。”", "“我们走吧！”", "好"]),
        ("hin", ["यह एक है। ", "यह दो है।"]),
    ],
)
def test_sentence_ends_are_found_in_any_script(language, sentences):
    assert sentence_ends("".join(sentences), language) == np.cumsum(list(map(len, sentences)))[:-1].tolist()


def test_the_space_between_sentences_follows_the_target_script(tokenizer):
    assert handled(Dictionary(tokenizer), ["A dog. A cat."], languages=("en", "ja")) == ["Ein Hund.Ein Katze."]
    assert handled(Dictionary(tokenizer), ["A dog。A cat"], languages=("zh", "en")) == ["Ein Hund。 Ein Katze"]


def test_a_glossary_is_followed(tokenizer):
    terms = {
        "dog": "Wauwau",
        "tennis ball": "Filzkugel",
        "ball": "Kugel",
        "Car": "Wagen",
        "the": "jenes",
        "cat": "Katze",
    }
    sources = ["The DOG sees a <b>tennis ball</b>.", "A ball, a car, a Car and a cat.", "{dog} dogs"]
    expected = [
        "Jenes Wauwau sieht ein <b>Filzkugel</b>.",
        "Ein Kugel, ein Auto, ein Wagen und ein Katze.",
        "{dog} dogs",
    ]
    assert handled(Dictionary(tokenizer), sources[::2], terms) == expected[::2]
    assert Counter(re.findall(r"\w+", handled(Dictionary(tokenizer), sources[1:2], terms)[0]))["Wagen"] == 1


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["dog\tWauwau"]),
        ("a.csv", ["\ufeffDeutsch;Englisch\r", "Wauwau;dog\r"]),
        ("omegat.txt", ["# Glossary -*- coding: utf-8 -*-", "dog\tWauwau", "bike\tRad\tcolloquial, as wanted"]),
        ("deepl.csv", ['"dog","toutou","EN","FR"', '"dog","Wauwau","EN","DE"']),
        ("quoted.tsv", ['"dog"\t"Wauwau"']),
        ("a.jsonl", ['{"en": "dog", "de": "Wauwau"}']),
    ],
)
def test_a_glossary_is_read_from_any_table(tokenizer, tmp_path, name, lines):
    assert handled(Dictionary(tokenizer), ["A dog."], write_lines(tmp_path / name, lines)) == ["Ein Wauwau."]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["dog\tHund", "cat\tKatze", "dog\tRüde"], "line 3: 'dog' is 'Rüde', but was 'Hund'"),
        (["dog\tHund", "cat\t"], "line 2: a term has an empty side"),
        (["dog"], "has one column"),
        ([], "has no terms"),
    ],
)
def test_a_bad_glossary_is_refused_by_its_line(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        Glossary.of(write_lines(tmp_path / "terms.tsv", lines), "en", "de")


def test_every_sentence_gets_its_lines_tag_or_that_of_the_target_language(tokenizer):
    lines, model = [">>fr<< A dog. A cat.", "A car.", "12", ">>de<< 12"], Dictionary(tokenizer)
    assert handled(model, lines, needs_tag=True)[2:] == ["12", "12"]
    assert model.seen == [">>fr<< A dog.", ">>fr<< A cat.", ">>de<< A car."]
    with pytest.raises(
        UserError, match=r"line 2 has no language tag\. Start it with one of this model's: >>de<< >>fr<<"
    ):
        handled(model, lines, languages=("en", "sv"), needs_tag=True)
    with pytest.raises(UserError, match="line 1 has the unknown tag '>>sv<<'"):
        handled(model, [">>sv<< A dog."])


def test_a_model_that_does_not_say_gets_its_target_languages_tag_or_a_refusal(tokenizer):
    handled(model := Dictionary(tokenizer), [">>fr<< A dog.", "A car."], needs_tag=None)
    assert model.seen == [">>fr<< A dog.", ">>de<< A car."]
    with pytest.raises(UserError, match="line 1 has no language tag"):
        handled(model, ["A car."], languages=("en", "sv"), needs_tag=None)


def test_a_glossary_is_utf8_whatever_the_input_is(tmp_path):
    for encoding in ("utf-8", "cp1252"):
        (tmp_path / "terms.tsv").write_bytes("bike\tbécane\n".encode(encoding))
        [term] = Glossary.of(tmp_path / "terms.tsv", "en", "fr", "cp1252").added_to([], "a bike")
        assert term.text == "bécane"


def test_doubts_name_their_text_and_can_be_turned_off(tokenizer):
    lines, doubts = ["A dog.", "The child has 42.", "A one two three four five six seven eight dog."], []
    handled(Dictionary(tokenizer, copies=False), lines, doubts=doubts, warn=False)
    handled(Dictionary(tokenizer, copies=False), lines, doubts=doubts)
    assert doubts == [
        (2, "the model changed or left out 42, which was put back"),
        (3, "the translation repeats itself: 'ding'"),
    ]


@pytest.mark.parametrize(
    ("source", "translation", "lost"),
    [
        ("1,500.5 on 05/12/2020", "1 500,5 am 12.05.2020", []),
        ("at 10:30 or 3 p.m. or 5:00", "à 10 h 30 ou 15 heures ou 5 heures", []),
        ("in 2012 300 came", "300 kamen 2012", []),
        ("the 21st, 5km", "der 21., 5 km", []),
        ("42", "٤٢", []),
        ("1234", "1243", ["1234"]),
        ("$224.99", "22499", ["224.99"]),
        ("$224.99", "224 und 99", ["224.99"]),
        ("12 and 12", "12", ["12"]),
        ("19-2207-C", "19C 2207", ["19-2207-C"]),
        ("COVID-19 on 2020-03-05, a 20-year plan", "COVID-19-Plan am 5.3.2020, 20 Jahre", []),
        ("14-AUG-1965, AUG-15-1966 or 1967/AUGUST/16", "1965-08-14, 1966-08-15 oder 1967-08-16", []),
        ("555-1234-99", "555 99 1234", ["555-1234-99"]),
        ("DE811122233 A320", "DES811122233 A320", ["DE811122233"]),
    ],
)
def test_only_numbers_that_really_changed_count_as_lost(source, translation, lost):
    assert [source[start:end] for start, end in changed_numbers(source, translation).lost] == lost


def test_only_repeats_that_the_source_lacks_count():
    stuck = "ein Mann in einem blauen Hemd ein Mann in einem blauen Hemd"
    answers = {"no, no, no, no, no": "nein, nein, nein, nein, nein", "A man!": stuck}
    handled(Script(answers), list(answers), doubts=(doubts := []), split_sentences=False)
    assert doubts == [(2, "the translation repeats itself: 'ein mann in einem blauen hemd'")]


@pytest.mark.parametrize(
    ("source", "answers", "expected"),
    [
        ("{name} is empty.", {"Tom is empty.": "Tom är tom."}, "{name} är tom."),
        ("%d has two.", {"25 has two.": "25 hat 25.", "7 has two.": "7 hat 2."}, "%d hat 2."),
        ("{name} has 50% at 3.5 kg", {"Tom has 50% at 3.5 kg": "Tom 3,5 kg'da %50"}, "{name} 3,5 kg'da %50"),
        ("{name} has 3.5 kg", {"Tom has 3.5 kg": "Tom 3,5 kg'da <b>"}, "{name} 3,5 kg'da b"),
        ("A car has DE811122233.", {"A car has DE811122233.": "Ein Auto hat DES811223."}, "Ein Auto hat DE811122233."),
        ("$224.99 and 7 cats", {"$224.99 and 7 cats": "24949 $ und 7 Katzen"}, "224.99 $ und 7 Katzen"),
        ("A car has 19-2207-C.", {"A car has 19-2207-C.": "Ein Auto hat 19C 2207."}, "Ein Auto hat 19-2207-C."),
        ("[Ben] A cat runs.", {"[Ben] A cat runs.": "Ein Ben Katze rennt."}, "[Ben] Ein Katze rennt."),
        ("Past 7 days", {"Past 7 days": "Sept jours", "Past 25 days": "25 jours"}, "7 jours"),
        ("The dog has 12", {"The dog has 12": "Das Hund hat", "The dog has 25": "Das Hund"}, "Das Hund hat 12"),
        ("A dog runs, a cat runs!", {"A dog runs, a cat runs!": "Ein Hund~"}, "Ein Hund rennt, Ein Katze rennt!"),
        ("A dog, a cat!", {"A dog, a cat!": "Hund Hund Hund Hund Hund"}, "Ein Hund, Ein Katze!"),
    ],
)
def test_whatever_the_model_writes_no_word_or_number_is_lost(source, answers, expected):
    assert handled(Script(answers), [source]) == [expected]


INVENTED, LONG = "Das Hotel liegt in der Mitte der Stadt.", "The child sees a dog and the cat has a ball!"


@pytest.mark.parametrize(
    ("source", "answers", "expected", "doubt"),
    [
        ("a dog", {"a dog": INVENTED}, "Ein Hund", None),
        ("the dog", {"the dog": "the dog", "The dog": "The dog"}, "Das Hund", None),
        ("The dog sees a cat and the child.", {"The dog sees a cat and the child.": "Hund."}, None, None),
        (
            LONG,
            {LONG: "Hund"},
            "Das Kind sieht ein Hund Und das Katze hat ein Ball!",
            "is far shorter than its source, so it was made in two parts",
        ),
        ("dog", dict.fromkeys(["dog", "Dog", "Dog."], INVENTED), INVENTED, "is far longer than its source"),
        ("pm", {"pm": INVENTED}, "pm", "is a copy of its source"),
        ("pm", {"pm": INVENTED, "Pm": "Hund"}, "Hund", "is a second guess at a word on which the model failed"),
        ("Zorblat Quux", {}, "Zorblat Quux", None),
    ],
)
def test_what_is_made_up_copied_or_left_out_is_tried_again_and_flagged_if_it_stays(source, answers, expected, doubt):
    [found] = handled(Script(answers), [source], doubts=(doubts := []))
    assert found == (expected or "Das Hund sieht ein Katze und das Kind.")
    assert doubts == ([(1, f"the translation {doubt}")] if doubt else [])


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("You must not\nsee the dog.", 1),
        ("You must not\r\n  see a dog", 1),
        ("> A child runs\n> and runs.", 1),
        ("A child sees the\nZorblat.", 1),
        ("A child and a cat and a red car and a dog and a ball see\nTom run.", 1),
        ("A dog runs.\nA cat runs.", 2),
        ("A car is\nred. A cat runs.", 2),
        ("dog\ncat\ncar", 3),
        ("A dog\nA cat runs.", 2),
        ("A dog has:\na cat\n- a car.", 3),
        ("A child sees\n\na dog.", 2),
    ],
)
def test_a_sentence_that_runs_over_a_line_break_is_translated_whole_and_wrapped_again(tokenizer, text, sentences):
    [found] = handled(model := Dictionary(tokenizer), [text])
    assert len(model.seen) == sentences
    assert re.findall(r"\r?\n[ >]*", found) == re.findall(r"\r?\n[ >]*", text)
    assert [bool(line.strip()) for line in found.split("\n")] == [bool(line.strip()) for line in text.split("\n")]


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("A ch<wbr>ild ru<b>ns</b>", ["A child runs"]),
        ("A dog<img src=a>runs", ["A dog runs"]),
        ("<b>Zorblat</b><i>A dog</i>", ["Zorblat", "A dog"]),
        ("A dog<sup>12</sup> has x<sub>i</sub>", ["A dog has Tom"]),
        ("See %1$sthe dog%2$s", ["See the dog"]),
    ],
)
def test_a_tag_between_letters_parts_them_only_if_they_are_two_words(tokenizer, text, seen):
    handled(model := Dictionary(tokenizer), [text])
    assert model.seen == seen


def test_what_fails_in_parts_too_is_flagged():
    handled(Script({"A dog, a cat!": "Ein~", "a cat!": "E~"}), ["A dog, a cat!"], doubts=(doubts := []))
    assert doubts == [(1, "the translation reached the length limit, and is cut off")]


@pytest.mark.parametrize("seed", range(4))
def test_every_number_is_kept_whatever_a_model_writes(tokenizer, seed):
    dice = random.Random(seed)
    cases = [[dice.choice(["DE{}", "{}", "{}.25"]).format(dice.randint(100, 999)) for _ in range(3)] for _ in range(40)]
    sources = ["A dog has {}, a cat {} and the child {} balls.".format(*numbers) for numbers in cases]
    for at, translation in enumerate(handled(Vandal(tokenizer, seed), sources, n=2)):
        assert all(number in translation for number in cases[at // 2]), translation


@pytest.mark.parametrize(
    "line",
    [
        "A\u00a0dog\u202fruns.",
        "A do\u00adg r\u200buns.",
        "\u202a\u200eA dog runs.\u202c",
        "A dog runs." + "\u200c\u00a0" * 10,
    ],
)
def test_invisible_characters_never_reach_the_model(tokenizer, line):
    assert handled(model := Dictionary(tokenizer), [line])[0].strip() == "Ein Hund rennt."
    assert model.seen == ["A dog runs."]


@pytest.mark.parametrize("name", ["Zoë", "Sômé-Luçbédâ", "Việt", "한국"])
def test_a_name_that_the_model_cannot_read_is_kept_though_its_accents_are_written_apart(name):
    tokenizer = load_tokenizer(ROOT / "tests/released/third/t5")  # it has no pieces for bytes
    apart = unicodedata.normalize("NFD", name)
    address = f"https://example.org/{apart}"
    [result] = handled(Dictionary(tokenizer), [f"a dog sees {apart} and {address}"])
    assert result == f"Ein Hund sieht {name} und {address}"


def test_an_ordinal_is_no_bullet_where_the_language_has_such(tokenizer):
    handled(model := Dictionary(tokenizer), ["3. Oktober ist", "- 2. Platz ist"], languages=("de", "en"))
    assert model.seen == ["3. Oktober ist", "2. Platz ist"]


def test_a_flood_of_flags_is_kept(tokenizer):
    assert handled(Dictionary(tokenizer), [f"A dog {'🇩🇪' * 10_000}"]) == [f"Ein Hund {'🇩🇪' * 10_000}"]


def test_equal_sentences_are_searched_once(tokenizer):
    assert handled(model := Dictionary(tokenizer), ["A dog. A dog.", "A dog."]) == ["Ein Hund. Ein Hund.", "Ein Hund."]
    assert model.seen == ["A dog."]

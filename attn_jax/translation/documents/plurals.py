"""Works out which plural forms a language needs, and the source of each."""

import functools
from collections.abc import Callable, Mapping

from babel import Locale, localedata

from attn_jax.text.languages import shortest_code

CATEGORIES = ("zero", "one", "two", "few", "many", "other")
NUMBERS = tuple(dict.fromkeys((1, 25, 3, 5, *range(2, 120), 0)))  # the first of a form is its example

Form = tuple[str, int | None]  # a text to translate, and the number that the model should see in it


def form_for(numbers: list[int], one: str, other: str) -> Form:
    """Returns the source of the form for these numbers. If 21 is among them, "%d file" will do, but not "One file"."""
    shows_the_number = all(one.count(sign) == other.count(sign) for sign in "%{#")
    if 1 in numbers and 2 not in numbers and (shows_the_number or max(numbers) == 1):
        return one, 1
    return other, next((number for number in numbers if number != 1 and 25 not in numbers), None)


def all_forms(given: Mapping[str, str], language: str | None) -> dict[str, Form]:
    """Returns the forms that are `given` by CLDR's categories or as =N, and before "other" those that are lacking."""
    forms: dict[str, Form] = {name: (text, 1 if name in ("one", "=1") else None) for name, text in given.items()}
    depends_on_the_number = "one" in given or any(sign in given.get("other", "") for sign in "%{#")
    for name in CATEGORIES[:-1] if "other" in given and depends_on_the_number else ():
        numbers = [n for n in NUMBERS if _category_of(language or "en")(n) == name and f"={n}" not in given]
        if numbers and (name == "one" or name not in given):
            forms[name] = form_for(numbers, given.get("one", given["other"]), given["other"])
    return dict(sorted(forms.items(), key=lambda form: form[0] == "other"))


def needs_more_than_two(language: str | None) -> bool:
    return len(all_forms({"one": "", "other": ""}, language)) > 2


@functools.cache
def locale_of(language: str) -> Locale | None:
    return Locale(code) if localedata.exists(code := shortest_code(language)) else None


def _category_of(language: str) -> Callable[[int], str]:
    return (locale_of(language) or Locale("en")).plural_form

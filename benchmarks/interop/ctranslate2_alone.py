"""Translates standard input with a T5 in CTranslate2 and no code of ours, for scores and times to compare with.

Its folder comes from CTranslate2's own converter:

    ct2-transformers-converter --model google-t5/t5-small --copy_files tokenizer.json --output_dir FOLDER
"""

import argparse
import os
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prefix", help='Such as "translate English to German: ".')
    arguments = parser.parse_args()

    import ctranslate2
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    translator = ctranslate2.Translator(str(arguments.folder), inter_threads=os.cpu_count() or 1, intra_threads=1)
    ids = tokenizer.get_vocab()
    sources = [tokenizer.encode(arguments.prefix + line.strip()).tokens for line in sys.stdin]
    for result in translator.translate_batch(sources, beam_size=4, max_batch_size=1024, batch_type="tokens"):
        print(tokenizer.decode([ids[piece] for piece in result.hypotheses[0] if piece in ids]))


if __name__ == "__main__":
    main()

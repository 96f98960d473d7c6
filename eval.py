"""python eval.py MODEL [--source FILE --reference FILE ...] [KEY=VALUE ...]"""

from attn_jax.cli import main

if __name__ == "__main__":
    main("eval")

"""python train.py CONFIG [KEY=VALUE ...] --run DIR"""

from attn_jax.cli import main

if __name__ == "__main__":
    main("train")

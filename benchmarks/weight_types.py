"""Times each weight type beside llama.cpp's own kernels, on a generated model of 120M weights.

python benchmarks/weight_types.py FOLDER [TYPE...]

FOLDER keeps the models, which take a while to write.
"""

import sys
from pathlib import Path

import numpy as np

from localspec.bench.pass_costs import measure_passes
from localspec.engine.knobs import Knobs

TYPES = (
    "iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s iq1_s iq1_m q2_k q3_k q4_k q5_k q6_k iq4_xs iq4_nl mxfp4 q4_0 q4_1"
)
TYPES += " q5_0 q5_1 q8_0 tq2_0 f16 bf16 f32"
ROWS, REPEATS = (1, 2, 4, 8, 64), 7


def generated(folder, quant):
    path = folder / f"{quant}.gguf"
    if not path.exists():
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        import tiny
        from tiny_quant import encode

        def repeated(matrix, kind):
            """Quantising every row would take minutes."""
            some = encode(matrix[:64] if matrix.ndim == 2 else matrix, kind)
            return np.resize(some, (len(matrix), *some.shape[1:]))

        tiny.encode = repeated
        tiny.write_model(path, quant=quant, n_embd=2048, n_ff=8192, n_head=32, n_head_kv=8)
    return path


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print("Speed over stock for", ", ".join(map(str, ROWS)), "rows")
    for name in sys.argv[2:] or TYPES.split():
        model, knobs = generated(Path(sys.argv[1]), name), Knobs(context_length=256)
        report = measure_passes(model, knobs, [0], ROWS, REPEATS, lambda *_: None)
        print(name, *(f"{timing.stock / timing.ours:.2f}" for timing in report.passes), flush=True)

"""Records real replies once, and then judges the planner and the model-free drafters on them in seconds."""

import argparse
import tempfile
from pathlib import Path

from fit import fit_priors, fit_sources
from phrase_prompts import phrase_prompts
from phrase_table import phrase_table
from record import add_guesses, record
from recording import Recording
from simulate import CPUS, Machine, replay, summary

from localspec.bench.workloads import read_prompts
from localspec.config.methods import DRAFT_MODELS, MODEL_FREE
from localspec.drafters import phrases

# Each mode's free drafters, and its draft. The last three are named by the user and have no help.
MODES = {
    "no-draft": (MODEL_FREE, None),
    "auto": (MODEL_FREE, "vetted"),
    "named": ((), "named"),
    "useless": ((), "useless"),
    "costly": ((), "costly"),
}
PROCESSES = ("one", "new", "stored")


def judge(args: argparse.Namespace) -> None:
    recording, header = Recording.read(args.file), True
    for cpu in args.cpus:
        for mode in args.modes or (MODES if recording.drafter else ["no-draft"]):
            if MODES[mode][1] and not recording.drafter:
                raise SystemExit(f"The mode {mode} needs a draft's guesses. Add them with `guesses`.")
            with tempfile.TemporaryDirectory() as folder:
                stored = Path(folder, "planner.json") if args.processes == "stored" else None
                machine = Machine(cpu, args.size)
                figures = summary(
                    list(replay(recording, machine, *MODES[mode], args.processes != "one", stored))
                )
            if header:
                print(" " * 18 + "".join(f"{name[:12]:>13}" for name in figures))
            header = False
            print(f"{cpu:9}{mode:9}" + "".join(f"{value:13.3f}" for value in figures.values()), flush=True)


def record_replies(args: argparse.Namespace) -> None:
    prompts = read_prompts(args.prompts)
    record(args.model, prompts, args.temperature, args.max_tokens, args.threads, True).write(args.file)


def record_guesses(args: argparse.Namespace) -> None:
    recording = Recording.read(args.file)
    add_guesses(recording, args.method, args.draft, args.windows, args.threads)
    recording.write(args.file)


def fit(args: argparse.Namespace) -> None:
    recordings = list(map(Recording.read, args.files))
    for key, values in (fit_sources if args.what == "sources" else fit_priors)(recordings).items():
        print(f"    {key!r}: {'Weights' * (args.what == 'sources')}{values},")


def make_phrases(args: argparse.Namespace) -> None:
    recording = record(args.model, phrase_prompts(args.count), 0.8, 80, args.threads, False)
    phrases.FILE.write_text(phrase_table([recording]), "ascii")


def main() -> None:
    parser = argparse.ArgumentParser(prog="replay", description=__doc__)
    parser.add_argument("--threads", type=int, default=0, help="Default: all cores.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name, run, purpose):
        added = commands.add_parser(name, help=purpose)
        added.set_defaults(run=run)
        return added.add_argument

    add = command("record", record_replies, "record a model's replies")
    add("model")
    add("file", type=Path)
    add("--prompts", type=Path, default=Path(__file__).with_name("prompts.jsonl"))
    add("--temperature", type=float, default=0.0)
    add("--max-tokens", type=int, default=128)
    add = command("guesses", record_guesses, "add a draft model's guesses to a recording")
    add("file", type=Path)
    add("--method", choices=DRAFT_MODELS, default="draft_model")
    add("--draft", default="smollm2_135m:q4_0")
    add("--windows", type=int, nargs="+", default=[64, 128, 256, 1024], help="tokens of a prompt to read")
    add = command("judge", judge, "print speeds over plain decoding")
    add("file", type=Path)
    add("--cpus", nargs="+", choices=CPUS, default=list(CPUS))
    add("--modes", nargs="+", choices=MODES)
    add("--size", type=float, default=1.0, help="a pass's cost over SmolLM2 1.7B's; 1.8 for SmolLM3 3B")
    add(
        "--processes",
        choices=PROCESSES,
        default="one",
        help="or one for each reply: new, or with stored costs",
    )
    add = command("fit", fit, "print recycle's weights or the calibration's priors")
    add("what", choices=("sources", "priors"))
    add("files", type=Path, nargs="+")
    add = command("phrases", make_phrases, "write the package's table of phrases again")
    add("--model", default="smollm2_135m:q4_0")
    add("--count", type=int, default=600)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()

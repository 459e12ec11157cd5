"""Checks that several workers answer over HTTP from the bundle and the disk cache that one worker made.

    python benchmarks/shared_cache.py [MODEL] [--workers N] [--enable-expert-parallel]

The model is asked for a fact from the first pages of a long prompt. Pages from disk are rebuilt, which can change an
answer, so the workers are held to one worker that has also read them from there. The exit status is 1 if a check fails.
"""

import sys
import tempfile

import httpx
from served import NAME, Verdicts, served
from workload import make_parser

FACT = "4721"
NOTES = [f"On day {day} the weather was mild, and the boats came back before dark." for day in range(1, 40)]
NOTES.insert(4, f"The code of the harbour gate is {FACT}.")
QUESTION = f"{' '.join(NOTES)}\n\nWhat is the code of the harbour gate?"


def ask(*flags: str) -> tuple[str, int, int]:
    """A new server's answer, its prompt's tokens, and how many of those it found cached."""
    body = {"model": NAME, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 24}
    with served(*flags) as server:
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=600, trust_env=False)
    found = reply.raise_for_status().json()
    usage, answer = found["usage"], found["choices"][0]["message"]["content"]
    return answer, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--enable-expert-parallel", action="store_true")
    args, verdicts = parser.parse_args(), Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        flags = [args.model, "--kv-cache=adaptive", f"--kv-cache-dir={folder}", "--kv-cache-memory-bytes=256M"]
        flags += [f"--kv-bundle={args.kv_bundle}"] * bool(args.kv_bundle) + ["--max-model-len=4096"]
        answer, tokens, cached = ask(*flags)
        verdicts.check(FACT in answer and not cached, f"One worker, with {cached} of {tokens} cached: {answer!r}")
        wanted, tokens, on_disk = ask(*flags)
        verdicts.check(on_disk > tokens / 2, f"One worker again, with {on_disk} of {tokens} cached: {wanted!r}")
        answer, tokens, cached = ask(*flags, f"-tp={args.workers}", *["-ep"] * args.enable_expert_parallel)
        finding = f"{args.workers} workers, with {cached} of {tokens} cached: {answer!r}"
        verdicts.check((answer, cached) == (wanted, on_disk), finding)
    return int(verdicts.missed)


if __name__ == "__main__":
    sys.exit(main())

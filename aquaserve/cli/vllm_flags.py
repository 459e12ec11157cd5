"""vLLM's flags that have no setting here. Each is ignored, or refused with the reason."""

import argparse
from typing import Any

# What these ask for is so already, or tunes a part that we don't have. No answer depends on them.
IGNORED_SWITCHES = (
    "--async-scheduling",
    "--disable-custom-all-reduce",
    "--disable-fastapi-docs",
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-log-requests",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
    "--enable-tokenizer-info-endpoint",
    "--trust-remote-code",
)
IGNORED_VALUES = (
    "--block-size",
    "--distributed-executor-backend",
    "--max-log-len",
    "--swap-space",
    "--uvicorn-log-level",
)

_ONE_DEVICE = "a model runs on one device; --replicas runs several copies of it"
_LORA = "LoRA is not supported; merge the adapter into the weights"
_SPECULATION = "put it in --speculative-config"
_PROXY = "the server speaks plain HTTP over TCP, at the root; put a proxy in front of it"
_ONLY_GENERATION = "only text generation is supported"
_OWN_TOKENIZER = "only the model's own tokenizer is supported"
_OWN_DEFAULTS = "defaults for sampling come from the model's generation_config.json, and --override-generation-config"

REFUSED_SWITCHES = {"--enable-lora": _LORA, "--enable-expert-parallel": _ONE_DEVICE}
# The reason, then the values that ask for nothing and so are accepted.
REFUSED_VALUES: dict[str, tuple[str, ...]] = {
    "--tensor-parallel-size": (_ONE_DEVICE, "1"),
    "--pipeline-parallel-size": (_ONE_DEVICE, "1"),
    "--data-parallel-size": (_ONE_DEVICE, "1"),
    "--cpu-offload-gb": ("offloading weights is not supported", "0"),
    "--load-format": ("weights must be in safetensors files", "auto", "safetensors"),
    "--kv-cache-dtype": ("the cache's form is set by --kv-cache and --kv-bits", "auto"),
    "--lora-modules": (_LORA,),
    "--max-loras": (_LORA,),
    "--max-lora-rank": (_LORA,),
    "--speculative-model": (_SPECULATION,),
    "--num-speculative-tokens": (_SPECULATION,),
    "--ssl-keyfile": (_PROXY,),
    "--ssl-certfile": (_PROXY,),
    "--uds": (_PROXY,),
    "--root-path": (_PROXY,),
    "--task": (_ONLY_GENERATION, "auto", "generate"),
    "--runner": (_ONLY_GENERATION, "auto", "generate"),
    "--tokenizer": (_OWN_TOKENIZER,),
    "--tokenizer-mode": (_OWN_TOKENIZER, "auto", "hf"),
    "--chat-template-content-format": ("a template always gets a message's content as a string", "auto", "string"),
    "--generation-config": (_OWN_DEFAULTS, "auto"),
    "--seed": ("only a request can have a seed", "0"),
    "--max-logprobs": ("the limit is fixed", "20"),
    "--scheduling-policy": ("requests are served in the order of their arrival", "fcfs"),
    "--rope-scaling": ("""use --hf-overrides '{"rope_scaling": ...}'""",),
    "--download-dir": ("set HF_HUB_CACHE instead",),
    "--hf-token": ("set HF_TOKEN instead",),
    "--config": ("a file of settings is not supported; use flags or AQUASERVE_ variables",),
}
_SHORT = {
    "--tensor-parallel-size": "-tp",
    "--pipeline-parallel-size": "-pp",
    "--data-parallel-size": "-dp",
}


class _RefuseAction(argparse.Action):
    """Rejects an unsupported flag. `const` holds the reason, and then any values that are accepted."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        reason, *accepted = self.const
        if values not in accepted and not str(option_string).startswith("--no-"):
            only = f" (only {' or '.join(accepted)} is accepted)" if accepted else ""
            raise argparse.ArgumentError(self, reason + only)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    for flag in IGNORED_SWITCHES:
        parser.add_argument(flag, f"--no-{flag[2:]}", action="store_true", **hidden)
    for flag in IGNORED_VALUES:
        parser.add_argument(flag, **hidden)
    for flag, reason in REFUSED_SWITCHES.items():
        parser.add_argument(flag, f"--no-{flag[2:]}", action=_RefuseAction, nargs=0, const=(reason,), **hidden)
    for flag, refusal in REFUSED_VALUES.items():
        names = (flag, _SHORT[flag]) if flag in _SHORT else (flag,)
        parser.add_argument(*names, action=_RefuseAction, const=refusal, **hidden)

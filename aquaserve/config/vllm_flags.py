"""vLLM's flags that have no setting here. Each is accepted with a notice, or refused with the reason."""

from argparse import ArgumentTypeError
from collections.abc import Mapping

from aquaserve.config.option import flag_of

# What these ask for is so already, or tunes a part that we don't have. No answer depends on them.
IGNORED_SWITCHES = (
    *("--async-scheduling", "--disable-cascade-attn", "--disable-chunked-mm-input", "--disable-custom-all-reduce"),
    *("--disable-fastapi-docs", "--disable-frontend-multiprocessing", "--disable-hybrid-kv-cache-manager"),
    *("--disable-log-requests", "--disable-log-stats", "--disable-uvicorn-access-log", "--enable-auto-tool-choice"),
    *("--enable-chunked-prefill", "--enable-dbo", "--enable-eplb"),
    *("--enable-flashinfer-autotune", "--enable-log-requests", "--enable-mfu-metrics", "--enable-offline-docs"),
    *("--enable-prompt-tokens-details", "--enable-request-id-headers", "--enable-server-load-tracking"),
    *("--enable-tokenizer-info-endpoint", "--kv-sharing-fast-prefill", "--language-model-only", "--log-error-stack"),
    *("--numa-bind", "--skip-mm-profiling", "--trust-remote-code", "--use-tqdm-on-load"),
)
IGNORED_VALUES = (
    *("--additional-config", "--all2all-backend", "--allowed-local-media-path", "--api-server-count"),
    *("--attention-backend", "--attention-config", "--block-size", "--code-revision", "--collect-detailed-traces"),
    *("--compilation-config", "--disable-access-log-for-endpoints", "--distributed-executor-backend", "--eplb-config"),
    *("--gdn-prefill-backend", "--guided-decoding-backend", "--kernel-config", "--limit-mm-per-prompt"),
    *("--linear-backend", "--long-prefill-token-threshold", "--mamba-backend", "--mamba-block-size"),
    *("--mamba-cache-dtype", "--mamba-cache-mode", "--mamba-ssm-cache-dtype", "--max-cudagraph-capture-size"),
    *("--max-log-len", "--max-long-partial-prefills", "--max-num-partial-prefills", "--max-parallel-loading-workers"),
    *("--max-seq-len-to-capture", "--media-io-kwargs", "--mm-encoder-attn-backend", "--mm-encoder-tp-mode"),
    *("--mm-processor-cache-gb", "--mm-processor-cache-type", "--mm-processor-kwargs", "--model-impl"),
    *("--model-loader-extra-config", "--moe-backend", "--num-gpu-blocks-override", "--num-scheduler-steps"),
    *("--optimization-level", "--performance-mode", "--prefix-caching-hash-algo", "--safetensors-load-strategy"),
    *("--stream-interval", "--swap-space", "--uvicorn-log-level"),
)
IGNORED_LISTS = ("--cudagraph-capture-sizes", "--cuda-graph-sizes", "--allowed-media-domains")

_ONE_MACHINE = "--tensor-parallel-size splits a model between one machine's devices, and --replicas runs copies of it"
_LORA = "LoRA is not supported; merge the adapter into the weights"
_SPECULATION = "put it in --speculative-config"
_ONLY_GENERATION = "only text generation is supported"
_NO_PLUGINS = "vLLM's plugins and middleware can't be loaded"
_HUB_FORMAT = "a model is read from its config.json, tokenizer.json and safetensors files"
_CACHE_FORM = (
    "the cache's form is set by --kv-cache and --kv-bits. By default it takes about 2 bits a value while idle and 4 "
    "while running, within --kv-max-loss, and `--kv-cache exact` keeps the model's dtype"
)

REFUSED_SWITCHES = {"--enable-lora": _LORA, "--enable-sleep-mode": "the server can't release its GPU and stay up"}
# The reason, then the values that ask for nothing and so are accepted.
REFUSED_VALUES: dict[str, tuple[str, ...]] = {
    "--pipeline-parallel-size": (_ONE_MACHINE, "1"),
    "--data-parallel-size": (_ONE_MACHINE, "1"),
    "--decode-context-parallel-size": (_ONE_MACHINE, "1"),
    "--nnodes": (_ONE_MACHINE, "1"),
    "--cpu-offload-gb": ("offloading weights is not supported", "0"),
    "--load-format": (_HUB_FORMAT, "auto", "safetensors"),
    "--config-format": (_HUB_FORMAT, "auto", "hf"),
    "--tokenizer-mode": (_HUB_FORMAT, "auto", "hf"),
    "--kv-cache-dtype": (_CACHE_FORM, "auto"),
    "--kv-transfer-config": ("KV connectors are not supported; servers share pages by --kv-cache-dir",),
    "--lora-modules": (_LORA,),
    "--max-loras": (_LORA,),
    "--max-lora-rank": (_LORA,),
    "--speculative-model": (_SPECULATION,),
    "--num-speculative-tokens": (_SPECULATION,),
    "--task": (_ONLY_GENERATION, "auto", "generate"),
    "--runner": (_ONLY_GENERATION, "auto", "generate"),
    "--convert": (_ONLY_GENERATION, "auto", "none"),
    "--chat-template-content-format": ("a template always gets a message's content as a string", "auto", "string"),
    "--logprobs-mode": ("log-probabilities are the model's own", "raw_logprobs"),
    "--rope-scaling": ("""use --hf-overrides '{"rope_scaling": ...}'""",),
    "--logits-processors": (_NO_PLUGINS,),
    "--middleware": (_NO_PLUGINS,),
    "--reasoning-parser-plugin": (_NO_PLUGINS,),
    "--tool-parser-plugin": (_NO_PLUGINS,),
}
# Further values of those, for which the user gets something as good, and the reason as a notice.
SUBSTITUTED = {
    "--kv-cache-dtype": ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "nvfp4", "bfloat16", "float16"),
    "--load-format": ("mistral", "fastsafetensors", "runai_streamer"),
    "--config-format": ("mistral",),
    "--tokenizer-mode": ("mistral", "slow"),
}
OTHER_NAMES = {
    "--pipeline-parallel-size": ("-pp",),
    "--data-parallel-size": ("-dp",),
    "--decode-context-parallel-size": ("-dcp",),
    "--compilation-config": ("-cc",),
    "--attention-config": ("-ac",),
    "--optimization-level": ("-O",),
}
FLAGS = (*IGNORED_SWITCHES, *IGNORED_VALUES, *IGNORED_LISTS, *REFUSED_SWITCHES, *REFUSED_VALUES)


def checked(flag: str, value: object) -> object:
    """Returns a flag's value, or raises ArgumentTypeError if it asks for what we lack."""
    if flag in REFUSED_SWITCHES and value:
        raise ArgumentTypeError(REFUSED_SWITCHES[flag])
    if flag in REFUSED_VALUES:
        reason, *accepted = *REFUSED_VALUES[flag], *SUBSTITUTED.get(flag, ())
        if str(value) not in accepted:
            raise ArgumentTypeError(reason + (f" (only {' or '.join(accepted)} is accepted)" if accepted else ""))
    return value


def notices(settings: Mapping[str, object]) -> list[str]:
    """What to tell a user who gave these settings, by name."""
    given = {flag_of(name): value for name, value in settings.items()}
    ignored = [flag for flag in given if flag in (*IGNORED_SWITCHES, *IGNORED_VALUES, *IGNORED_LISTS)]
    lines = [f"These flags of vLLM's are not needed, and change nothing: {', '.join(ignored)}."] if ignored else []
    return lines + [
        f"{flag} {given[flag]} changes nothing: {REFUSED_VALUES[flag][0]}."
        for flag, values in SUBSTITUTED.items()
        if given.get(flag) in values
    ]

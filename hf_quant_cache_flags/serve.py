"""The flags of `serve`."""

import argparse

from .groups import add_budget_arguments, add_cache_arguments, add_linear_arguments, add_prompt_arguments


def serve(parser: argparse.ArgumentParser) -> None:
    """Run transformers' OpenAI-compatible server on the quantized cache."""
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = "All other flags, such as --continuous-batching, are those of `transformers serve --help`."
    parser.allow_abbrev = False
    parser.set_defaults(passed_on=[])
    add_cache_arguments(parser)
    parser.add_argument("--model-dtype", default="auto", help="of the weights (default: the checkpoint's)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="clients must send it; may be repeated (default: those in HF_QUANT_CACHE_API_KEY, with commas between)",
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="what clients call the model (default: MODEL)")
    parser.add_argument("--max-request-size", type="size", default="16MiB", metavar="SIZE", help="default: %(default)s")
    add_budget_arguments(parser)
    add_prompt_arguments(parser)
    add_linear_arguments(parser)

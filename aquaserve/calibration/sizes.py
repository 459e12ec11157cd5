"""How much text calibration works on. No torch."""

CONTEXT = 2048  # tokens in a row
HELD_OUT_ROWS = 2  # that the loss is measured on
PIECE = 512  # the most tokens that the model writes from one opening
AT_ONCE = 256  # the most pieces that it writes together


def tokens_wanted(width: int) -> int:
    """How many tokens to fit on. A predictor has up to 2C inputs, and needs many tokens for each."""
    return max(8 * CONTEXT, 32 * width)

"""How much calibration works on. No torch."""

CONTEXT = 2048  # tokens in a row
HELD_OUT_ROWS = 2  # that the loss is measured on
LONG_CONTEXT = 8192  # of the text that the model did not write, which the loss is also measured on
WIDEST_WHOLE = 1024  # of a layer's keys, if it is not sliced
PIECE = 512  # the most tokens that the model writes from one opening
AT_ONCE = 256  # the most pieces that it writes together


def slices_for(kv_heads: int, head_size: int) -> int:
    """Into how many slices of heads a layer is cut, each coded as a layer of its own.

    Codes, and the work of fitting and decoding them, grow with the square of a layer's width. A layer without grouped
    heads is so wide that they would rival its weights, and so redundant that one slice predicts the next well.
    """
    if kv_heads * head_size <= WIDEST_WHOLE:
        return 1
    return next((slices for slices in range(4, kv_heads) if kv_heads % slices == 0), kv_heads)


def tokens_wanted(width: int) -> int:
    """How many tokens to fit this width on. A predictor has up to 2C inputs, and needs many tokens for each."""
    return max(8 * CONTEXT, 32 * width)

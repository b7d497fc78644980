from hedgerow.federation.float_sums import LIMIT, as_floats, float_form, float_part

__all__ = ["LIMIT", "as_floats", "float_form", "float_part"]

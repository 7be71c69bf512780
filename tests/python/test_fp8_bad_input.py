"""Bad FP8 inputs and scales raise an error that names the argument, before any write."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e4m3fnuz
from ml_dtypes import float8_e5m2 as e5m2

import foveal
from foveal import Quantized
from support import assert_refuses, zeros


def scales(*shape):
    return np.ones(shape, np.float32)


def attend(*, out, q_scale=None, k_scale=None, v_scale=None, **qkv):
    wrapped = map(Quantized, (qkv[name] for name in "qkv"), (q_scale, k_scale, v_scale))
    foveal.attention(*wrapped, out=out)


QKV = {"q": zeros(2, 5, 16, 16, dtype=e4m3), "out": zeros(2, 5, 16, 16)}
QKV |= {name: zeros(2, 7, 2, 16, dtype=e4m3) for name in "kv"}
HALF = {name: zeros(*QKV[name].shape) for name in "qkv"}

# The arguments that differ from QKV, the error, and what its message must say.
BAD_ATTENTION = [
    ({"k": zeros(2, 7, 2, 16, dtype=e5m2)}, TypeError, r"^k .*float8_e5m2.*float8_e4m3fn"),
    ({"v": HALF["v"]}, TypeError, r"^v .*bfloat16.*float8_e4m3fn"),
    ({"q": HALF["q"]}, TypeError, r"^k .*float8_e4m3fn.*bfloat16"),
    (HALF | {"v_scale": 2.0}, TypeError, r"^v has a scale and dtype bfloat16"),
    ({"out": QKV["q"]}, TypeError, r"^out .*float8_e4m3fn"),
    ({"q_scale": zeros(16, 1)}, TypeError, r"^q_scale .*bfloat16.*float32"),
    ({"k_scale": [1.0, 1.0]}, TypeError, r"^k_scale .*list"),
    ({"q_scale": scales(16)}, ValueError, r"^q_scale .*\[16\].*constant.*\[16, 1\]"),
    ({"k_scale": scales(2)}, ValueError, r"^k_scale .*\[2\].*broadcast"),
    ({"k_scale": scales(16, 1)}, ValueError, r"^k_scale .*\[16, 1\].*\[2, 7, 2, 16\]"),
    ({"v_scale": scales(3, 1, 2, 1)}, ValueError, r"^v_scale .*\[3, 1, 2, 1\]"),
    ({"v_scale": scales(2, 7, 2, 1)}, ValueError, r"^v_scale .*constant along v's tokens"),
    ({"v_scale": scales(1, 1, 1, 1, 1)}, ValueError, r"^v_scale .*broadcast"),
]

X = {"x": zeros(2, 5, 3, 16), "out": zeros(2, 5, 3, 16, dtype=e4m3)}
PACKED_X = {name: array[0] for name, array in X.items()}
BAD_QUANTIZE = [
    ({"x": [1.0]}, TypeError, r"^x .*list"),
    ({"x": X["out"]}, TypeError, r"^x .*float8_e4m3fn"),
    ({"dtype": "int8"}, TypeError, r"^dtype .*e4m3.*int8"),
    ({"dtype": "e5m2"}, TypeError, r"^out .*float8_e5m2.*float8_e4m3fn"),
    ({"scale": zeros(3, 1)}, TypeError, r"^scale .*bfloat16.*float32"),
    ({"scale": "1"}, TypeError, r"^scale .*str"),
    ({"x": zeros(5, 16)}, ValueError, r"^x .*\[5, 16\].*rank 4"),
    ({name: array[..., :12] for name, array in X.items()}, ValueError, r"^x .*12.*multiple of 8"),
    ({"out": PACKED_X["out"]}, ValueError, r"^out .*\[5, 3, 16\]"),
    ({"per": "token"}, ValueError, r"^per .*'token'"),
    (PACKED_X | {"per": "batch_head"}, ValueError, r"^per .*packed"),
    ({"scale": 0}, ValueError, r"^scale .*positive.*0"),
    ({"scale": float("nan")}, ValueError, r"^scale .*nan"),
    ({"scale": scales(3)}, ValueError, r"^scale .*\[3\].*broadcast"),
    ({"scale": scales(16)}, ValueError, r"^scale .*\[16\].*constant"),
    (PACKED_X | {"scale": scales(1, 1, 3, 1)}, ValueError, r"^scale .*\[5, 3, 16\]"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_ATTENTION)
def test_bad_fp8_attention(back_end, changes, error, message):
    assert_refuses(back_end, attend, QKV | changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), BAD_QUANTIZE)
def test_bad_quantize(back_end, changes, error, message):
    assert_refuses(back_end, foveal.quantize, X | changes, error, message)


def test_another_fp8_type_is_not_taken_for_ours():
    with pytest.raises(TypeError, match=r"^q.*float8_e4m3fnuz"):
        foveal.attention(*(QKV[name].astype(float8_e4m3fnuz) for name in "qkv"))


def test_the_other_operations_take_no_fp8():
    x = zeros(1, 64, 1, 16, dtype=e4m3)
    with pytest.raises(TypeError, match=r"^q .*float8_e4m3fn"):
        foveal.video_sparse_attention(x, x, x, grid=(4, 4, 4), topk=1)
    with pytest.raises(TypeError, match=r"^q .*float8_e4m3fn"):
        foveal.delta_rule(x, x, x, scales(1, 64, 1), scales(1, 64, 1))


def test_bad_buffers_for_quantize():
    x, out = zeros(2, 5, 3, 16, dtype=np.float32), X["out"].copy()
    with pytest.raises(ValueError, match=r"^out overlaps x"):
        foveal.quantize(x, out=x.view(e4m3)[..., :16])
    with pytest.raises(ValueError, match=r"^scale overlaps x"):
        foveal.quantize(x, out=Quantized(out, x[:, :1, :, :1]))
    with pytest.raises(ValueError, match=r"^out.scale .*\(2, 1, 3, 1\).*\(3,\)"):
        foveal.quantize(x, out=Quantized(out, scales(3)))
    with pytest.raises(ValueError, match=r"^out .*scale is given"):
        foveal.quantize(x, scale=1.0, out=Quantized(out, scales(1, 1, 3, 1)))

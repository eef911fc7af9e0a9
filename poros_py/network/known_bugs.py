"""The faults of TensorRT-RTX that poros_py works around. The code cites each by its name.

`tests/known_bugs` reproduces each one, as a strict expected failure on the versions given here.
When a release passes such a test, its workaround may go once older releases are not supported.
"""

from typing import NamedTuple

from poros_py.network.binding import IS_RTX, trt


class Bug(NamedTuple):
    symptom: str
    versions: tuple[str, ...] = ("1.6",)
    """Those that it was seen in, on compute capability 9.0.

    With none, it was seen once, and no network is known to show it now.
    """

    @property
    def is_present(self) -> bool:
        """Whether the installed version is known to have it."""
        return IS_RTX and ".".join(trt.__version__.split(".")[:2]) in self.versions


# Wrong results
TF32_IGNORES_FLAG = Bug("float32 matmuls and convolutions use TF32 whatever the flags say")
FUSED_SUM_OF_MATMULS = Bug(
    "With dynamic shapes, a fused sum of matmuls or convolutions is wrong", ()
)
SHARED_MATMUL_OPERAND = Bug("Matmuls that share an operand are merged, wrongly at some sizes")
EPILOGUE_READS_WRONGLY = Bug("A convolution's fused epilogue reads its second tensor wrongly")
EPILOGUE_ENDS_IN_TWO_CASTS = Bug("An epilogue that ends with a cast to half and back is wrong")
EPILOGUE_ROUNDS_TO_INTEGERS = Bug("An epilogue's cast to integers rounds, where it should truncate")
EPILOGUE_LOSES_BIAS = Bug("A linear layer loses its bias if its ReLU or GELU is then multiplied")
EPILOGUE_MISREADS_SCALAR = Bug("A batched matmul of single rows is wrong if a scalar follows")
READS_UNWRITTEN_MEMORY = Bug(
    "At a few shapes, an engine with merged matmuls reads scratch memory that it has not written"
)
ROW_ORDER_MISPLACED = Bug("After attention, a matmul of transposed rows reorders the wrong axis")
CAST_MATMUL_AFTER_LOOP = Bug("After a loop, an fp16 matmul between casts can be wrong")
FP16_CONV3D_LOSES_A_DIGIT = Bug("The fp16 3-D convolution is off by two units in the last place")
ATTENTION_LAYER_IS_UNSOUND = Bug(
    "The attention layer is wrong in a whole Llama, and fails to build beside other attention",
    ("1.4",),
)
AVERAGE_MISCOUNTS_PADDING = Bug("Average pools that differ only in counting padding are merged")
MAXIMUM_LOSES_NAN = Bug("MAX and MIN keep the first operand's NaN alone, or in fp16 the second's")
POOLING_SKIPS_NAN = Bug("Max pooling skips NaN")
REDUCTION_SKIPS_NAN = Bug("A MAX or MIN reduction skips NaN")
REDUCTION_MIXES_UP_VIEWS = Bug("A reduction takes a tensor for its view, as in `x - x.roll(1)`")
BROADCAST_OUTGROWS_ROW = Bug("A softmax or layer norm is wrong where it is broadcast a few times")
STEP_MOVES_ABOVE_SUM = Bug("A slice with a step is wrong after a sum that keeps its axis")
UNROLLED_REDUCTION_MISREADS = Bug("A reduction is wrong after a softmax of up to 6 elements")
CLIP_LOSES_NAN = Bug("CLIP turns NaN into its lower bound")

# Failures to build, load or run
DECONVOLUTION_FAILS = Bug("A deconvolution fails to build, or is wrong, for many settings")
CONSTANT_LOGIC_FAILS = Bug("`x & False` and `x | True` fail to build")
NON_ZERO_FAILS = Bug("The NonZero layer fails to build")
VECTOR_MATMUL_FAILS = Bug("Matmuls of one vector with operands of two ranks fail to build")
ONE_HEAD_ATTENTION_CRASHES = Bug(
    "The builder crashes on one-head attention that is transposed back"
)
ONE_CHANNEL_SLICE_POOLING_FAILS = Bug("cuDNN refuses to pool a slice that has one channel", ())
USER_ALLOCATION_FAILS = Bug("With REQUIRE_USER_ALLOCATION, a dynamic engine fails to run")
EMPTY_PADDING_CRASHES = Bug(
    "If two kernels share a padding that one call left empty, the next reads an illegal address"
)
REFUSES_HOPPER = Bug("An engine cannot be loaded on compute capability 9.0", ("1.7",))

# Time and memory
BUILDER_IS_EXPONENTIAL = Bug("Building and compiling a chain of ops on tiny tensors is exponential")
MERGES_POINTWISE_CONVOLUTIONS = Bug(
    "The weights of two wide pointwise convolutions are multiplied on the host, for up to a minute",
    ("1.4", "1.5"),
)
KERNELS_ARE_NEVER_UNLOADED = Bug("Each load of an engine's kernels keeps host memory for good")
CONTEXT_GROWS_WITH_SHAPES = Bug("A context keeps host memory for each change of shape")

"""The ATen ops that Poros or Torch-TensorRT converts, and the few of them that we do not."""

_NAMES = """
    Int IntImplicit __and__ __getitem__ __or__ __round_to_zero_floordiv __xor__ _adaptive_avg_pool2d
    _adaptive_avg_pool3d _cdist_forward _convolution _embedding_bag _native_batch_norm_legit
    _native_batch_norm_legit_no_training _pad_circular _pdist_forward _prelu_kernel _reshape_copy
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _set_item _shape_as_tensor _softmax _to_copy abs acos acosh
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d add add_ addmm all amax amin any append arange argmax
    argmin as_strided asin asinh atan atan2 atanh avg_pool1d avg_pool2d avg_pool3d baddbmm
    batch_norm bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil chunk clamp clamp_max
    clamp_min clip clone constant_pad_nd contiguous conv1d conv2d conv3d convolution copy cos cosh
    cumsum detach diagonal div div_ dot dropout dropout_ einsum elu embedding embedding_bag empty eq
    erf exp expand expand_as expm1 feature_alpha_dropout feature_dropout flatten flip floor
    floor_divide floordiv fmod frobenius_norm full full_like gather ge gelu grid_sampler
    grid_sampler_2d group_norm gru_cell gt hardsigmoid hardtanh hardtanh_ index index_copy index_put
    index_select instance_norm isfinite isinf isnan layer_norm le leaky_relu leaky_relu_ len
    linalg_cross linalg_norm linear linspace list log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lstm lstm_cell lt masked_fill matmul max max_pool1d max_pool2d max_pool3d
    maximum mean meshgrid min minimum mm mul mul_ mv narrow native_batch_norm native_dropout
    native_group_norm native_layer_norm ne neg nonzero norm ones pad permute pixel_shuffle
    pixel_unshuffle pow prelu prod rand randn randperm reciprocal reflection_pad1d reflection_pad2d
    reflection_pad3d relu relu6 relu6_ relu_ remainder repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d reshape resize_ roll round rsqrt rsub scalar_tensor
    scaled_dot_product_attention scatter select sigmoid sigmoid_ sign silu sin sinh size slice
    slice_scatter softmax softplus sort split split_with_sizes sqrt square squeeze stack sub sub_
    sum sym_numel sym_size t tan tanh tanh_ tensor tile to topk transpose trunc unbind unflatten
    unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d view vstack where zeros zeros_like
"""
PEERS_OPS = _NAMES.split()

_RANDOM = "An engine cannot draw from PyTorch's random stream, so its result would not be PyTorch's"
LEFT_OUT = {
    "nonzero": "TensorRT-RTX 1.6 fails to build `NonZero`, so it converts only as a "
    "[result with static shapes](compiling.md#sizes-that-depend-on-data)",
    "rand": _RANDOM,
    "randn": _RANDOM,
    "randperm": _RANDOM,
}

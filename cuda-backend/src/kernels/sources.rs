//! The files in `cu/`.

/// The start of every source. It is no template, as PTX has braces and percent signs of its own.
pub(super) const PTX: &str = include_str!("cu/ptx.cu");

macro_rules! templates {
    ($($name:ident)*) => {
        &[$((stringify!($name), include_str!(concat!("cu/", stringify!($name), ".cu")))),*]
    };
}

pub(super) const TEMPLATES: &[(&str, &str)] = templates! {
    admit attention_common attention_decode attention_prefill attention_ring attention_softmax
    attention_work courier decode_codes decode_inputs decode_rounds decode_scales decode_work
    drawing elect embed exchange fetch formats group grouping mailbox map matmul_common matmul_decode
    matmul_part matmul_prefill matmul_rounded matmul_tiles matmul_work merge merging narrow nominate
    nomination prelude ranking record route router routing sample score shaping slice_max slices
    span spans sum_common sum_gathered sum_mailbox sum_shares unpack weight_operands weight_stream
};

// Whether an output draws from other logits than the model's.
fn is_shaped(record: u32) -> bool {
    return (step_words[record + {{ output.mask_at }}u] | step_words[record + {{ output.edits + 1 }}u] | step_words[record + {{ output.own_edits + 1 }}u]) != 0u;
}

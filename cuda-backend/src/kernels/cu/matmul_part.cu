    // The part that has the tile's expert and the block `row_block` of its rows, and how tokens come and go.
    const unsigned expert = counts_as(tile.expert);
    Part part = {};
{% for part in parts %}
    if (const unsigned start = (row_block - {{ part.first_block }}) * block_rows; start < {{ part.rows }} && expert - {{ part.first_expert }} < {{ part.experts }}) {
        const RowLayout layout = layout{{ part.format }};
        const unsigned at = {{ part.offset }} + (expert - {{ part.first_expert }}) * {{ part.expert_stride }} + start * layout.bytes();
        part = {{ "{" }}{{ part.buffer }} + at, {{ part.format }}, {{ part.first_row }} + start, {{ part.rows }} - start, layout};
    }
{% endfor %}
    if (part.rows == 0) return;

    const auto input_of = [&](unsigned token) -> const float* {
        if (token >= tile.count) return nullptr;
        const unsigned row = tile.row(token);
        return input.row(select_outputs ? output_record(step, row)[{{ output.row }}] : row / pairs_per_input);
    };
    // Stores a token's sums for rows `first` and `first + 1` of the part.
    const auto store_sums = [&](unsigned token, unsigned first, float scale, float sum0, float sum1) {
        if (token >= tile.count || first >= part.rows) return;
        const unsigned row = tile.row(token);
{% if paired %}
        store(row, (part.first_row + first) / 2, mul(sum0, scale), mul(sum1, scale));
{% else %}
        store(row, part.first_row + first, mul(sum0, scale), 0.0f);
        if (first + 1 < part.rows) store(row, part.first_row + first + 1, mul(sum1, scale), 0.0f);
{% endif %}
    };

use laguna_compiler::format::CacheElement;
use laguna_compiler::{Layout, Rounded};

use super::*;

const WINDOW: usize = 40;

fn cache(pages: [u32; 2]) -> Cache {
    let options = Options {
        fuse: true,
        layout: Layout::one_card(),
        cache_element: CacheElement::F16,
        rounded: Rounded::Neither,
        round_inputs: false,
        max_model_len: 1 << 16,
        pages,
        max_sequences: 2,
        decode_rows: 16,
        prefill_rows: 64,
        usual_drafts: 0,
        inspect: false,
    };
    Cache::new(&options, 2, WINDOW as u32, true)
}

/// Runs of distinct tokens, joined.
fn text(runs: &[Range<u32>]) -> Vec<u32> {
    runs.iter().cloned().flatten().collect()
}

/// Takes a request through the cache as the engine would, and gives the positions that it reused.
fn serve(cache: &mut Cache, prompt: &[u32], reply: &[u32]) -> usize {
    let (tokens, mut prefix) = ([prompt, reply].concat(), Prefix::default());
    let mut pages = cache.open(prompt, prompt.len() - 1, &mut prefix, 0).unwrap();
    let (reused, mut length) = (pages.reused(), pages.reused());
    while length < tokens.len() {
        length = if length < prompt.len() { prompt.len().min(length + 64) } else { length + 1 };
        assert!(cache.grow(&mut pages, length));
        cache.publish(&mut pages, &tokens[..length], &mut prefix);
        cache.slide(&mut pages, length);
        assert!(pages.released[SLIDING] * PAGE <= (length + 1).saturating_sub(WINDOW));
        assert!(pages.held[SLIDING].len() <= 4, "more than a window is held");
    }
    cache.close(pages);
    assert_eq!(cache.usage(), 0.0);
    reused
}

#[test]
fn a_next_turn_reuses_the_prompt_with_or_without_the_reply() {
    let (prompt, reply) = (text(&[0..600, 0..400]), text(&[5000..5500, 0..400]));
    for (kept, reused) in [(1000, 992), (990, 976), (1900, 1888)] {
        let mut cache = cache([256, 20]);
        assert_eq!(serve(&mut cache, &prompt, &reply), 0);
        let next = [&[&prompt[..], &reply].concat()[..kept], &[7; 50]].concat();
        assert_eq!(serve(&mut cache, &next, &[]), reused);
    }
}

#[test]
fn a_repeated_prompt_leaves_one_token_to_compute() {
    let mut cache = cache([64, 20]);
    let prompt = text(&[0..64, 0..64]);
    assert_eq!([(); 3].map(|()| serve(&mut cache, &prompt, &[1, 2])), [0, 112, 112]);
}

#[test]
fn an_edited_history_goes_back_to_a_periodic_window_and_then_to_its_branch() {
    let mut cache = cache([8192, 48]);
    let edited = |edit: u32| text(&[0..20_000, edit..edit + 12_000]);
    assert_eq!(
        [100_000, 200_000, 300_000].map(|edit| serve(&mut cache, &edited(edit), &[])),
        [0, 16_384, 20_000]
    );
}

#[test]
fn the_oldest_prefix_gives_way_from_its_end() {
    let mut cache = cache([20, 64]);
    let [first, second] = [0, 1000].map(|start| text(&[start..start + 200, 0..8]));
    assert_eq!(
        [&first, &second, &first].map(|prompt| serve(&mut cache, prompt, &[])),
        [0, 0, 7 * PAGE]
    );
}

#[test]
fn a_sequence_that_cannot_grow_takes_nothing() {
    let mut cache = cache([4, 8]);
    let open = |cache: &mut Cache, length, spare| {
        cache.open(&vec![1; length], length - 1, &mut Prefix::default(), spare)
    };
    let (mut first, second) = (open(&mut cache, 32, 0).unwrap(), open(&mut cache, 17, 0).unwrap());
    assert_ne!(first.table_at, second.table_at);
    assert!(open(&mut cache, 1, 0).is_none() && !cache.grow(&mut first, 33));
    assert_eq!(cache.pools[SLIDING].available(), 8);
    cache.close(second);
    assert!(open(&mut cache, 17, 1).is_none() && cache.grow(&mut first, 64));
}

use std::ops::Range;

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
        overlapped: false,
        usual_drafts: 0,
        inspect: false,
        offload: Default::default(),
    };
    Cache::new(&options, 2, WINDOW as u32, Some(Root::default()), Tiers::default())
}

/// Runs of distinct tokens, joined.
fn text(runs: &[Range<u32>]) -> Vec<u32> {
    runs.iter().cloned().flatten().collect()
}

/// Takes a request through the cache as the engine would, and gives the positions that it reused.
fn serve(cache: &mut Cache, prompt: &[u32], reply: &[u32]) -> usize {
    let (tokens, mut prefix) = ([prompt, reply].concat(), Prefix::default());
    let mut pages = cache.open(prompt, prompt.len() - 1, &mut prefix, &[], 0).unwrap();
    let (reused, mut length) = (pages.reused(), pages.reused());
    while length < tokens.len() {
        length = if length < prompt.len() { prompt.len().min(length + 64) } else { length + 1 };
        cache.grow(&mut pages, length).unwrap();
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
        cache.open(&vec![1; length], length - 1, &mut Prefix::default(), &[], spare)
    };
    let (mut first, second) = (open(&mut cache, 32, 0).unwrap(), open(&mut cache, 17, 0).unwrap());
    assert_ne!(first.table_at, second.table_at);
    assert!(open(&mut cache, 1, 0).is_err() && cache.grow(&mut first, 33).is_err());
    assert_eq!(cache.pools[SLIDING].available(), 8);
    cache.close(second);
    assert!(open(&mut cache, 17, 1).is_err() && cache.grow(&mut first, 64).is_ok());
}

/// A conversation whose every turn adds a message of 100 tokens and a reply of 30.
struct Talk(Vec<u32>);

impl Talk {
    fn new(name: u32) -> Self {
        Self(text(&[name * 10_000..name * 10_000 + 100, 0..100]))
    }

    /// Gives how many of the tokens that the cache had seen were computed again.
    fn turn(&mut self, cache: &mut Cache) -> usize {
        let seen = self.0.len() / PAGE * PAGE;
        self.0.extend(0..100);
        let reply = [7; 30];
        let reused = serve(cache, &self.0, &reply);
        self.0.extend(reply);
        seen - reused
    }
}

#[test]
fn a_busy_conversation_does_not_push_out_the_window_of_one_that_waits() {
    let (mut cache, mut waiting, mut busy) = (cache([1024, 32]), Talk::new(1), Talk::new(2));
    waiting.turn(&mut cache);
    busy.turn(&mut cache);
    assert_eq!((0..60).map(|_| busy.turn(&mut cache)).sum::<usize>(), 0);
    assert_eq!(waiting.turn(&mut cache), 0);
}

#[test]
fn conversations_that_have_ended_leave_room_for_an_edit_of_the_last_turn() {
    let (mut cache, mut talk) = (cache([4096, 96]), Talk::new(100));
    (1..40).for_each(|name| _ = Talk::new(name).turn(&mut cache));
    talk.turn(&mut cache);
    let before = talk.0.clone();
    (0..2).for_each(|_| _ = talk.turn(&mut cache));
    let edited = [&before[..], &[9; 50]].concat();
    assert_eq!(serve(&mut cache, &edited, &[]), before.len() / PAGE * PAGE);
}

#[test]
fn a_point_where_prompts_parted_outlasts_the_turns_that_follow_it() {
    let mut cache = cache([4096, 40]);
    let start = |name: u32| Talk(text(&[0..320, name * 10_000..name * 10_000 + 300]));
    start(1).turn(&mut cache);
    let mut second = start(2);
    (0..40).for_each(|_| _ = second.turn(&mut cache));
    assert_eq!(serve(&mut cache, &start(3).0, &[]), 320);
}

#[test]
fn pages_that_are_computed_again_take_the_place_of_their_twins() {
    let mut cache = cache([48, 12]);
    let first = text(&[0..100, 0..220]);
    serve(&mut cache, &first, &[]);
    // This shares ten full-attention pages with the first, but finds no window after them.
    let edited = [&first[..160], &[9; 160]].concat();
    assert_eq!(serve(&mut cache, &edited, &[]), 0);
    // There is room for this beside the edited prompt, but not beside the first too.
    serve(&mut cache, &[5; 27 * PAGE], &[]);
    let hashes = cache.hashes(&edited, &mut Prefix::default()).to_vec();
    assert_eq!(cache.longest_match(&hashes).0, 20);
}

#[test]
fn only_a_prompt_with_the_same_salt_finds_a_prefix() {
    let (mut cache, prompt) = (cache([64, 20]), text(&[0..50, 0..50]));
    let salted = |salt: &str| Prefix::salted(Some(salt.to_owned()));
    let mut own = salted("a");
    let mut pages = cache.open(&prompt, 99, &mut own, &[], 0).unwrap();
    cache.grow(&mut pages, 100).unwrap();
    cache.publish(&mut pages, &prompt, &mut own);
    let others = [salted("a"), salted("b"), salted(""), Prefix::default()];
    assert_eq!(others.map(|mut other| cache.cached(&prompt, &mut other)), [96, 0, 0, 0]);

    cache.forget_all();
    cache.close(pages);
    assert_eq!((cache.cached(&prompt, &mut own), cache.usage()), (0, 0.0));
}

#[test]
fn a_pool_with_one_window_for_each_conversation_loses_only_their_replies() {
    let mut cache = cache([4096, 100]);
    let mut histories: Vec<_> = (1..=14).map(|name| Talk::new(name).0).collect();
    let reply = [7; 200];
    for turn in 0..3 {
        for history in &mut histories {
            let reused = serve(&mut cache, history, &reply);
            // The last prompt ended before the last reply and the 20 tokens after it.
            assert!(turn == 0 || reused + PAGE > history.len() - 220, "{reused} in turn {turn}");
            history.extend(reply.into_iter().chain(0..20));
        }
    }
}

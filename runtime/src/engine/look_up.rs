//! Look-up drafts: where a sequence's last tokens have come before, what followed them then.
//!
//! An agent spends much of its output copying from a prompt that the drafter's window cannot see.

use laguna_compiler::step::DECODE_ROWS;

use super::PerRow;

/// With its anchor, a full block fills one tile of the decode kernels.
pub(super) const MOST_DRAFTS: usize = DECODE_ROWS as usize - 1;
/// Places are indexed by so many tokens before them, which is the shortest match.
const KEY: usize = 4;
/// These two bound the work of a search, whatever the length of the sequence.
const MOST_CANDIDATES: usize = 16;
const LONGEST_MATCH: usize = 64;
const FEWEST_BUCKETS: usize = 256;

/// An earlier place that has the same tokens before it as the end of the sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Match {
    at: usize,
    /// How many, up to [`LONGEST_MATCH`].
    pub length: usize,
}

impl Match {
    /// What follows there. Past the end of `tokens` it goes on with its own, as a repetition does.
    pub(super) fn continuation(self, tokens: &[u32], count: usize) -> PerRow<u32> {
        tokens[self.at..].iter().copied().cycle().take(count).collect()
    }
}

/// The places of one sequence, in chains by the hash of the tokens before them. 0 ends a chain.
#[derive(Default)]
pub(super) struct Index {
    /// For each bucket, its latest place.
    latest: Vec<u32>,
    /// For each place so far, the one before it in its bucket.
    earlier: Vec<u32>,
    /// How far back the last match lay.
    distance: Option<usize>,
}

impl Index {
    /// The longest match that it finds for `tokens`, which must start with those of the last call.
    pub(super) fn search(&mut self, tokens: &[u32]) -> Option<Match> {
        let end = tokens.len();
        if end <= KEY {
            return None;
        }
        self.extend(tokens);
        let first = self.latest[self.bucket(&tokens[..end])];
        let chain = std::iter::successors(Some(first), |&at| Some(self.earlier[at as usize]));
        let chain = chain.take_while(|&at| at > 0).take(MOST_CANDIDATES).map(|at| at as usize);
        // A copy that is under way wins a tie, and after that the nearest does.
        let under_way = self.distance.map(|distance| end - distance);
        let matches = under_way.into_iter().chain(chain).map(|at| {
            let pairs = tokens[..at].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            Match { at, length: pairs.take_while(|(then, now)| then == now).count() }
        });
        let best = matches.min_by_key(|found| LONGEST_MATCH - found.length);
        let best = best.filter(|found| found.length >= KEY);
        self.distance = best.map(|found| end - found.at).or(self.distance);
        best
    }

    /// Adds the places that have a token after them.
    fn extend(&mut self, tokens: &[u32]) {
        if tokens.len() > self.latest.len() {
            self.latest = vec![0; (2 * tokens.len()).next_power_of_two().max(FEWEST_BUCKETS)];
            self.earlier = vec![0; KEY];
        }
        for at in self.earlier.len()..tokens.len() {
            let bucket = self.bucket(&tokens[..at]);
            self.earlier.push(std::mem::replace(&mut self.latest[bucket], at as u32));
        }
    }

    /// That of the place after `before`. A collision only wastes a candidate.
    fn bucket(&self, before: &[u32]) -> usize {
        let mix = |hash: u64, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = before[before.len() - KEY..].iter().fold(0, mix);
        (hash >> (u64::BITS - self.latest.len().ilog2())) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length of the match, and three drafts.
    fn drafts(index: &mut Index, tokens: &[u32]) -> Option<(usize, Vec<u32>)> {
        index.search(tokens).map(|found| (found.length, found.continuation(tokens, 3).to_vec()))
    }

    #[test]
    fn the_longest_match_wins_and_then_the_nearest() {
        let earlier = [0, 1, 2, 3, 4, 10, 11, 12, 1, 2, 3, 4, 20, 21, 22];
        let after = |last: &[u32]| drafts(&mut Index::default(), &[&earlier, last].concat());
        assert_eq!(after(&[0, 1, 2, 3, 4]), Some((5, vec![10, 11, 12])));
        assert_eq!(after(&[9, 1, 2, 3, 4]), Some((4, vec![20, 21, 22])));
        assert_eq!(after(&[9, 9, 2, 3, 4]), None);
    }

    #[test]
    #[ignore = "a benchmark"]
    fn benchmark() {
        // Of four tokens there are only 256 runs, so every chain is as long as it may be.
        for (vocabulary, length) in
            [4, 100_000].map(|it| [4 << 10, 256 << 10].map(|n| (it, n))).concat()
        {
            let mut random = fastrand::Rng::with_seed(1);
            let tokens: Vec<u32> = (0..length + 2048).map(|_| random.u32(..vocabulary)).collect();
            let (mut index, started) = (Index::default(), std::time::Instant::now());
            index.search(&tokens[..length]);
            let built = started.elapsed();
            (length..tokens.len()).for_each(|end| _ = index.search(&tokens[..=end]));
            let (each, step) = (built / length as u32, (started.elapsed() - built) / 2048);
            println!("{length} tokens of {vocabulary}: {each:?} to index each, {step:?} a step");
        }
    }

    #[test]
    fn a_repetition_goes_on_past_the_end() {
        assert_eq!(drafts(&mut Index::default(), &[7, 8, 7, 8, 7, 8]), Some((4, vec![7, 8, 7])));
        assert_eq!(drafts(&mut Index::default(), &[7; 4]), None);
    }

    #[test]
    fn a_far_copy_is_followed_through_text_that_is_common_and_past_an_edit() {
        // Every line ends alike, for longer than a match is measured.
        let line = |number: u32| (1000 + 8 * number..1008 + 8 * number).chain(0..80);
        let file: Vec<u32> = (0..40).flat_map(line).collect();
        let mut tokens: Vec<u32> = file.iter().copied().chain(10_000..260_000).collect();
        let (mut index, mut missed) = (Index::default(), Vec::new());
        for (at, &token) in file.iter().enumerate() {
            if drafts(&mut index, &tokens).is_none_or(|(_, drafts)| drafts[0] != token) {
                missed.push(at);
            }
            tokens.push(if at == 900 { 999 } else { token });
        }
        assert_eq!(missed, [0, 1, 2, 3, 901, 902, 903, 904]);
    }
}

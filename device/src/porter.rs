//! Copies between a device's buffers and host memory, from another thread and beside its jobs.

use std::ops::Range;

use laguna_compiler::Place;
use rayon::prelude::*;

use crate::DeviceError;

/// Each call returns when its copies are done. They are not ordered with jobs, so no job that is in
/// flight may write what is downloaded, or use what is uploaded.
///
/// Lengths are multiples of 4, and those of a call add up to at most what the porter was made for.
/// Pieces that follow one another in a buffer should do so in the list, and are then copied as one.
pub trait Porter: Send {
    fn download(&mut self, pieces: &mut [(Place, &mut [u8])]) -> Result<(), DeviceError>;

    fn upload(&mut self, pieces: &[(Place, &[u8])]) -> Result<(), DeviceError>;
}

/// The copies that pieces take, each with its range in a staging buffer that holds them end to end.
pub fn runs(pieces: &[(Place, impl AsRef<[u8]>)]) -> Vec<(Place, Range<usize>)> {
    let (mut runs, mut end) = (Vec::<(Place, Range<usize>)>::new(), 0);
    for (place, bytes) in pieces {
        let start = end;
        end += bytes.as_ref().len();
        match runs.last_mut() {
            Some((first, run))
                if *place == (Place { offset: first.offset + run.len() as u64, ..*first }) =>
            {
                run.end = end;
            }
            _ => runs.push((*place, start..end)),
        }
    }
    runs
}

/// Fills the pieces from a staging buffer. One thread would not keep up with the link to a card.
pub fn unstage(mut staged: &[u8], pieces: &mut [(Place, &mut [u8])]) {
    let sources: Vec<_> =
        pieces.iter().filter_map(|(_, to)| staged.split_off(..to.len())).collect();
    pieces.par_iter_mut().zip_eq(sources).for_each(|((_, to), from)| to.copy_from_slice(from));
}

/// The reverse of [`unstage`].
pub fn stage(pieces: &[(Place, &[u8])], mut staging: &mut [u8]) {
    let claim = |(_, from): &(_, &[u8])| staging.split_off_mut(..from.len());
    let places: Vec<_> = pieces.iter().filter_map(claim).collect();
    pieces.par_iter().zip_eq(places).for_each(|((_, from), to)| to.copy_from_slice(from));
}

#[cfg(test)]
mod tests {
    use laguna_compiler::plan::BufferId;

    use super::*;

    #[test]
    fn only_pieces_that_follow_one_another_in_one_buffer_are_joined() {
        let at = |card, buffer, offset| Place { card, buffer: BufferId::Cache(buffer), offset };
        let places = [at(0, 0, 8), at(0, 0, 16), at(0, 0, 32), at(0, 1, 40), at(1, 1, 48)];
        assert_eq!(
            runs(&places.map(|place| (place, [0; 8]))),
            [(places[0], 0..16), (places[2], 16..24), (places[3], 24..32), (places[4], 32..40)]
        );
    }
}

//! The NCCL transport. One thread makes all cards' calls of a transfer, in one group.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use laguna_device::{Deadline, DeviceError};

use super::Groups;
use super::nccl_api::{Api, Comm, FLOAT32};
use super::transfer::{AllGather, Move, Transfer};
use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Buffer, Event, Handle, Stream};

/// Its usual failure on consumer boards is to wait for ever, with no error.
pub(crate) const IF_IT_HANGS: &str = "try NCCL_P2P_DISABLE=1; NCCL_DEBUG=WARN shows more";

pub(crate) struct Nccl {
    api: &'static Api,
    /// For all the cards, and for those of each stage, a communicator for each.
    cliques: BTreeMap<Vec<usize>, Vec<Handle<Comm>>>,
    /// Sends go through this clique, as each one takes memory on its cards.
    everyone: Vec<usize>,
}

impl Nccl {
    /// Connects the cards, on a thread that is left behind if that takes longer than `patience`.
    pub(crate) fn open(cards: &[OpenCard], groups: Groups, patience: Duration) -> Result<Self> {
        let streams: Vec<_> = cards.iter().map(|card| Arc::clone(&card.stream)).collect();
        if super::repeats_a_card(cards) {
            return Err(DeviceError::new("NCCL cannot use one card twice".into()));
        }
        let api = Api::get()?;
        tracing::info!("connecting the cards through NCCL, for up to {patience:.0?}");
        let (sender, receiver) = mpsc::channel();
        // It gives up first, if it can.
        let until = Instant::now() + patience;
        std::thread::spawn(move || sender.send(Self::connect(api, &streams, groups, until)));
        let deadline = Deadline::after(patience + Duration::from_secs(1));
        let connected = deadline.wait(|slice| receiver.recv_timeout(slice).ok());
        connected.unwrap_or_else(|| Err(overdue()))
    }

    fn connect(
        api: &'static Api,
        streams: &[Arc<Stream>],
        groups: Groups,
        until: Instant,
    ) -> Result<Self> {
        let everyone: Vec<usize> = (0..streams.len()).collect();
        let mut nccl = Self { api, cliques: BTreeMap::new(), everyone: everyone.clone() };
        let cliques: BTreeSet<_> =
            groups.stages().chain([everyone]).filter(|it| it.len() > 1).collect();
        for ranks in cliques {
            let ids: Vec<c_int> =
                ranks.iter().map(|&card| streams[card].context.id as c_int).collect();
            let mut comms = vec![null_mut(); ids.len()];
            // SAFETY: both arrays have the length given.
            api.check(unsafe {
                (api.init_all)(comms.as_mut_ptr(), ids.len() as c_int, ids.as_ptr())
            })?;
            nccl.cliques.insert(ranks, comms.into_iter().map(Handle).collect());
        }
        // Too late, the streams are another transport's.
        in_time(until)?;
        let words = |stream: &Arc<Stream>| Buffer::zeroed(stream, 4 * (streams.len() as u64 + 1));
        let buffers: Vec<Buffer> = streams.iter().map(words).collect::<Result<_>>()?;
        if let Err(error) = nccl.make_first_calls(streams, &buffers, groups, until) {
            nccl.abort();
            // Freeing them would wait for work that may never end.
            std::mem::forget(buffers);
            return Err(error);
        }
        Ok(nccl)
    }

    /// NCCL opens a link at its first use. That may block, and must not happen within a capture.
    fn make_first_calls(
        &self,
        streams: &[Arc<Stream>],
        buffers: &[Buffer],
        groups: Groups,
        until: Instant,
    ) -> Result<()> {
        let word = |card: usize, index: usize| buffers[card].at(4 * index as u64, 4);
        let stream = |card: usize| &*streams[card];
        for ranks in groups.stages().filter(|ranks| ranks.len() > 1) {
            let ranks = ranks.iter().map(|&card| (card, word(card, 0), word(card, 1))).collect();
            self.in_group(|| self.all_gather(&AllGather { ranks, words: 1 }, stream))?;
        }
        let send = |(from, to)| Move {
            from: (from, word(from, 0)),
            to: vec![(to, word(to, 1 + from))],
            words: 1,
        };
        self.in_group(|| self.pairwise(&Vec::from_iter(groups.pairs().map(send)), stream))?;
        for stream in streams {
            let done = Event::new(stream)?;
            stream.record(&done)?;
            while !done.is_done()? {
                self.healthy()?;
                in_time(until)?;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Whether the transfer is an all-gather among cards that have a clique.
    fn gathers(&self, transfer: &Transfer) -> bool {
        transfer.all_gather(0).is_some_and(|gather| self.cliques.contains_key(&gather.cards()))
    }

    /// Moves the first so many of the transfer's rows.
    pub(crate) fn submit(
        &self,
        transfer: &Transfer,
        rows: usize,
        cards: &[OpenCard],
    ) -> Result<()> {
        let stream = |card: usize| &*cards[card].stream;
        if let Some(gather) = transfer.all_gather(rows).filter(|_| self.gathers(transfer)) {
            return self.in_group(|| self.all_gather(&gather, stream));
        }
        let moves = transfer.moves(rows);
        moves.iter().try_for_each(|each| each.copy_on_its_own_card(cards))?;
        self.in_group(|| self.pairwise(&moves, stream))
    }

    fn in_group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes no argument, and the group is always ended.
        self.api.check(unsafe { (self.api.group_start)() })?;
        let queued = calls();
        // SAFETY: a group is open.
        queued.and(self.api.check(unsafe { (self.api.group_end)() }))
    }

    fn all_gather<'a>(
        &self,
        gather: &AllGather,
        stream: impl Fn(usize) -> &'a Stream,
    ) -> Result<()> {
        let comms = self.cliques[&gather.cards()].iter().filter(|_| gather.words > 0);
        gather.ranks.iter().zip(comms).try_for_each(|(&(card, from, to), comm)| {
            // SAFETY: the communicator, the stream and both ranges are of one card, and live.
            self.api.check(unsafe {
                (self.api.all_gather)(from, to, gather.words, FLOAT32, comm.0, stream(card).raw.0)
            })
        })
    }

    fn pairwise<'a>(&self, moves: &[Move], stream: impl Fn(usize) -> &'a Stream) -> Result<()> {
        let comms = &self.cliques[&self.everyone];
        for Move { from, to, words } in moves.iter().filter(|each| each.words > 0) {
            for to in to.iter().filter(|to| to.0 != from.0) {
                let calls = [(self.api.send, from, to.0), (self.api.receive, to, from.0)];
                for (call, &(card, address), peer) in calls {
                    let (comm, stream) = (comms[card].0, stream(card).raw.0);
                    // SAFETY: the communicator, the stream and the range are of one card, and live.
                    let status =
                        unsafe { call(address, *words, FLOAT32, peer as c_int, comm, stream) };
                    self.api.check(status)?;
                }
            }
        }
        Ok(())
    }

    /// Reports what has gone wrong in NCCL's own threads.
    pub(crate) fn healthy(&self) -> Result<()> {
        self.cliques.values().flatten().try_for_each(|comm| {
            let mut status = 0;
            // SAFETY: the communicator is live, and the pointer is to a live integer.
            self.api.check(unsafe { (self.api.async_error)(comm.0, &mut status) })?;
            self.api.check(status)
        })
    }

    /// Tells NCCL's kernels to stop waiting for a card that has failed.
    pub(crate) fn abort(mut self) {
        let api = self.api;
        for comm in std::mem::take(&mut self.cliques).into_values().flatten() {
            // An abort can itself block, on its peers' or on a graph, so nobody waits for it.
            std::thread::spawn(move || api.abort(comm));
        }
    }
}

fn overdue() -> DeviceError {
    DeviceError::new(format!("NCCL did not connect in time; {IF_IT_HANGS}"))
}

fn in_time(until: Instant) -> Result<()> {
    if Instant::now() < until { Ok(()) } else { Err(overdue()) }
}

impl Api {
    fn abort(&self, comm: Handle<Comm>) {
        // SAFETY: the communicator is live, and not used again.
        unsafe { (self.abort)(comm.0) };
    }
}

/// The cards must be idle, and graphs that use NCCL dropped: it waits for both.
impl Drop for Nccl {
    fn drop(&mut self) {
        for comm in self.cliques.values().flatten() {
            // SAFETY: the communicator is live, and not used again.
            unsafe { (self.api.destroy)(comm.0) };
        }
    }
}

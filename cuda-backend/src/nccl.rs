//! The NCCL transport. One thread makes all cards' calls of a transfer, in one group.
//!
//! The library is loaded here, as cudarc does not look for it under the name that it is installed by.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use laguna_device::DeviceError;
use libloading::Library;

use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Handle};
use crate::transfer::Transfer;

type Comm = *mut c_void;
type Status = c_int;

/// `ncclFloat32`. Words that are only moved keep their bits, whatever they hold.
const FLOAT32: c_int = 7;
/// As `ncclGetVersion` gives 2.18.
const OLDEST_VERSION: c_int = 21_800;

const HOW_TO_INSTALL: &str = "install libnccl2, or `pip install nvidia-nccl-cu13` (for a CUDA 12 \
    driver: nvidia-nccl-cu12) and put the folder with libnccl.so.2 on LD_LIBRARY_PATH";

/// The functions of nccl.h that are used.
struct Api {
    version: unsafe extern "C" fn(*mut c_int) -> Status,
    explain: unsafe extern "C" fn(Status) -> *const c_char,
    init_all: unsafe extern "C" fn(*mut Comm, c_int, *const c_int) -> Status,
    destroy: unsafe extern "C" fn(Comm) -> Status,
    abort: unsafe extern "C" fn(Comm) -> Status,
    async_error: unsafe extern "C" fn(Comm, *mut Status) -> Status,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Comm, CUstream) -> Status,
    send: unsafe extern "C" fn(Address, usize, c_int, c_int, Comm, CUstream) -> Status,
    receive: unsafe extern "C" fn(Address, usize, c_int, c_int, Comm, CUstream) -> Status,
    _library: Library,
}

impl Api {
    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: NCCL's initialisers are sound to run, each type is that of the declaration in
        // nccl.h, and the library is kept with its functions.
        unsafe {
            let library = Library::new("libnccl.so.2").or_else(|_| Library::new("libnccl.so"))?;
            Ok(Self {
                version: *library.get(b"ncclGetVersion")?,
                explain: *library.get(b"ncclGetErrorString")?,
                init_all: *library.get(b"ncclCommInitAll")?,
                destroy: *library.get(b"ncclCommDestroy")?,
                abort: *library.get(b"ncclCommAbort")?,
                async_error: *library.get(b"ncclCommGetAsyncError")?,
                group_start: *library.get(b"ncclGroupStart")?,
                group_end: *library.get(b"ncclGroupEnd")?,
                all_gather: *library.get(b"ncclAllGather")?,
                send: *library.get(b"ncclSend")?,
                receive: *library.get(b"ncclRecv")?,
                _library: library,
            })
        }
    }

    fn get() -> Result<&'static Self> {
        static API: LazyLock<std::result::Result<Api, libloading::Error>> =
            LazyLock::new(Api::load);
        let unusable = |why| DeviceError::new(format!("NCCL {why}: {HOW_TO_INSTALL}"));
        let api = API.as_ref().map_err(|error| unusable(format!("was not found ({error})")))?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        api.check(unsafe { (api.version)(&mut version) })?;
        if version < OLDEST_VERSION { Err(unusable("is older than 2.18".into())) } else { Ok(api) }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL gives a static C string for any status.
        let cause = unsafe { CStr::from_ptr((self.explain)(status)) }.to_string_lossy();
        Err(DeviceError::new(format!("NCCL failed: {cause}; NCCL_DEBUG=WARN shows more")))
    }
}

pub(crate) struct Nccl {
    api: &'static Api,
    /// The driver's id of each card.
    ids: Vec<c_int>,
    /// For each list of cards, a communicator for each.
    cliques: BTreeMap<Vec<usize>, Vec<Handle<Comm>>>,
    /// All the cards. Sends go through this clique, as each one takes memory on its cards.
    everyone: Vec<usize>,
}

impl Nccl {
    pub(crate) fn open(ids: &[usize]) -> Result<Self> {
        if (1..ids.len()).any(|index| ids[..index].contains(&ids[index])) {
            return Err(DeviceError::new("NCCL cannot use one card twice".into()));
        }
        let mut nccl = Self {
            api: Api::get()?,
            ids: ids.iter().map(|&id| id as c_int).collect(),
            cliques: BTreeMap::new(),
            everyone: (0..ids.len()).collect(),
        };
        nccl.connect(nccl.everyone.clone())?;
        Ok(nccl)
    }

    /// Does nothing if these cards are connected already.
    pub(crate) fn connect(&mut self, ranks: Vec<usize>) -> Result<()> {
        if !self.cliques.contains_key(&ranks) {
            let ids: Vec<c_int> = ranks.iter().map(|&card| self.ids[card]).collect();
            let mut comms = vec![null_mut(); ids.len()];
            // SAFETY: both arrays have the length given.
            self.api.check(unsafe {
                (self.api.init_all)(comms.as_mut_ptr(), ids.len() as c_int, ids.as_ptr())
            })?;
            self.cliques.insert(ranks, comms.into_iter().map(Handle).collect());
        }
        Ok(())
    }

    /// The transfer's [`Transfer::ranks`], if it has any, must be connected.
    pub(crate) fn submit(&self, transfer: &Transfer, cards: &[OpenCard]) -> Result<()> {
        // SAFETY: it takes no argument, and the group is always ended.
        self.api.check(unsafe { (self.api.group_start)() })?;
        let queued = match transfer.ranks() {
            Some(ranks) => self.all_gather(transfer, &self.cliques[&ranks], cards),
            None => self.pairwise(transfer, cards),
        };
        // SAFETY: a group is open.
        queued.and(self.api.check(unsafe { (self.api.group_end)() }))
    }

    fn all_gather(
        &self,
        transfer: &Transfer,
        comms: &[Handle<Comm>],
        cards: &[OpenCard],
    ) -> Result<()> {
        for (from, comm) in transfer.sources.iter().zip(comms) {
            let to = transfer.destinations.iter().find(|to| to.card == from.card);
            let to = to.expect("every rank is a destination").address;
            let stream = cards[from.card].stream.raw.0;
            // SAFETY: the communicator, the stream and both ranges are of one card, and live.
            self.api.check(unsafe {
                (self.api.all_gather)(from.address, to, from.words, FLOAT32, comm.0, stream)
            })?;
        }
        Ok(())
    }

    fn pairwise(&self, transfer: &Transfer, cards: &[OpenCard]) -> Result<()> {
        let comms = &self.cliques[&self.everyone];
        for &to in &transfer.destinations {
            for &from in transfer.sources.iter().filter(|source| source.words > 0) {
                if from.card == to.card {
                    to.copy_from(from, cards)?;
                    continue;
                }
                let send = (self.api.send, from.address, from.card, to.card);
                let receive = (self.api.receive, to.place_of(from), to.card, from.card);
                for (call, address, card, peer) in [send, receive] {
                    let (comm, stream) = (comms[card].0, cards[card].stream.raw.0);
                    // SAFETY: the communicator, the stream and the range are of one card, and live.
                    let status =
                        unsafe { call(address, from.words, FLOAT32, peer as c_int, comm, stream) };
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

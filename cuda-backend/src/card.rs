//! One card of the device: its stream, buffers and kernels.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use laguna_compiler::plan::{BufferId, Pool};
use laguna_device::DeviceError;
use rayon::prelude::*;

use crate::Result;
use crate::cubins::Cubins;
use crate::driver::{Address, Buffer, Call, Context, Event, Function, Pinned, Stream};
use crate::kernels::{self, Argument, Dispatch, Emitter, Source};
use crate::links::pinned_near;

/// Where an id repeats, each has its own stream and buffers in the one context.
pub(crate) struct OpenCard {
    pub stream: Arc<Stream>,
    /// For other cards to wait on, straight after it is recorded.
    marker: Event,
    buffers: HashMap<BufferId, Arc<Buffer>>,
    /// Experts, which its kernels fetch from host memory.
    hosted: HashMap<BufferId, Pinned>,
    /// Where the next layer's experts are fetched, and the event after the last such work.
    aside: (Stream, Event),
    card: kernels::Card,
    pub emitter: Emitter,
    /// For each of the emitter's sources, as far as they are loaded.
    pub functions: Vec<Function>,
}

impl OpenCard {
    pub(crate) fn new(id: usize, card: &kernels::Card) -> Result<Self> {
        Self::within(Context::open(id)?, card)
    }

    fn within(context: Arc<Context>, card: &kernels::Card) -> Result<Self> {
        let aside = Stream::new(Arc::clone(&context))?;
        let stream = Arc::new(Stream::new(context)?);
        Ok(Self {
            marker: Event::new(&stream)?,
            hosted: HashMap::new(),
            aside: (aside, Event::new(&stream)?),
            stream,
            buffers: HashMap::new(),
            card: *card,
            emitter: Emitter::new(card),
            functions: Vec::new(),
        })
    }

    /// A second stream on this card. It shares the weights and the cache, and has the
    /// [twins](BufferId::twin) of the other buffers under their names.
    pub(crate) fn twin(&self) -> Result<Self> {
        let mut twin = Self::within(Arc::clone(&self.stream.context), &self.card)?;
        for &id in self.buffers.keys() {
            if let Some(buffer) = self.buffers.get(&id.twin().unwrap_or(id)) {
                twin.buffers.insert(id, Arc::clone(buffer));
            }
        }
        Ok(twin)
    }

    /// Copies what jobs write, which is the step and the page tables, from its twin.
    pub(crate) fn take_inputs_from(&self, twin: &Self) -> Result<()> {
        for id in
            [BufferId::Step, BufferId::PageTable(Pool::Full), BufferId::PageTable(Pool::Sliding)]
        {
            if let (Some(from), Some(to)) = (twin.buffers.get(&id), self.buffers.get(&id)) {
                self.stream.copy_within(from.at(0, 0), to.at(0, 0), to.bytes as usize)?;
            }
        }
        Ok(())
    }

    pub(crate) fn free_buffers(&mut self) {
        self.buffers.clear();
        self.hosted.clear();
    }

    pub(crate) fn allocate(&mut self, sizes: &BTreeMap<BufferId, u64>) -> Result<()> {
        let (hosted, sizes): (BTreeMap<_, u64>, BTreeMap<_, u64>) =
            sizes.iter().partition(|(id, _)| matches!(id, BufferId::Host(_)));
        let free = self.stream.context.free_bytes()?;
        let allocate = |(&id, &bytes)| Ok((id, Arc::new(Buffer::zeroed(&self.stream, bytes)?)));
        self.buffers = sizes.iter().map(allocate).collect::<Result<_>>().map_err(|error| {
            let gibibytes = |bytes: u64| bytes as f64 / f64::from(1 << 30);
            DeviceError::new(format!(
                "{error}; the model needs {:.2} GiB there and {:.2} GiB were free: stop other \
                 programs on the card, or lower --gpu-memory-utilization or --max-model-len",
                gibibytes(sizes.values().sum()),
                gibibytes(free),
            ))
        })?;
        let pin = |(id, bytes)| Ok((id, pinned_near(self, bytes as usize / 4)?));
        self.hosted = hosted.into_iter().map(pin).collect::<Result<_>>()?;
        Ok(())
    }

    /// For loading.
    pub(crate) fn write(&mut self, buffer: BufferId, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(hosted) = self.hosted.get_mut(&buffer) else {
            return self.stream.write(self.address(buffer, offset, bytes.len()), bytes);
        };
        hosted.write_bytes(offset as usize / 4, bytes);
        Ok(())
    }

    pub(crate) fn copy(
        &mut self,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: usize,
    ) -> Result<()> {
        if let Some(hosted) = self.hosted.get_mut(&buffer) {
            hosted.write(to as usize / 4, &hosted.read(from as usize / 4, bytes / 4));
            return Ok(());
        }
        let [from, to] = [from, to].map(|offset| self.address(buffer, offset, bytes));
        self.stream.copy_within(from, to, bytes)
    }

    pub(crate) fn launch_aside(&self, function: usize, call: &Call) -> Result<()> {
        let (stream, done) = &self.aside;
        self.stream.record(&self.marker)?;
        stream.wait_for(&self.marker)?;
        stream.launch(&self.functions[function], call)?;
        stream.record(done)
    }

    pub(crate) fn rejoin(&self) -> Result<()> {
        self.stream.wait_for(&self.aside.1)
    }

    pub(crate) fn cache_buffers(&self) -> BTreeMap<BufferId, Arc<Buffer>> {
        let cache = self.buffers.iter().filter(|(id, _)| matches!(id, BufferId::Cache(_)));
        cache.map(|(&id, buffer)| (id, Arc::clone(buffer))).collect()
    }

    pub(crate) fn has(&self, buffer: BufferId) -> bool {
        self.buffers.contains_key(&buffer)
    }

    pub(crate) fn address(&self, buffer: BufferId, offset: u64, bytes: usize) -> Address {
        self.buffers[&buffer].at(offset, bytes)
    }

    /// The dispatch's function must be loaded.
    pub(crate) fn bind(&mut self, dispatch: &Dispatch) -> Result<Call> {
        let Dispatch { source, grid, threads, shared_bytes, ref arguments } = *dispatch;
        self.functions[source].allow_shared_bytes(shared_bytes)?;
        let value = |argument: &Argument| match *argument {
            Argument::Buffer(buffer @ BufferId::Host(_)) => self.hosted[&buffer].address(0, 0),
            Argument::Buffer(buffer) => self.address(buffer, 0, 0),
            Argument::Word(word) => word.into(),
            Argument::Address(address) => address,
        };
        Ok(Call { grid, threads, shared_bytes, arguments: arguments.iter().map(value).collect() })
    }

    fn unloaded(&self) -> &[Source] {
        &self.emitter.sources()[self.functions.len()..]
    }
}

/// Loads what the cards' emitters have added, compiling each source once for all cards of a kind.
/// Gives the number of functions loaded.
pub(crate) fn load_kernels(cards: &mut [OpenCard], cubins: &Cubins) -> Result<u64> {
    let wanted: HashMap<_, _> = cards
        .iter()
        .flat_map(|card| {
            card.unloaded()
                .iter()
                .map(|source| ((card.card.compute_capability, &source.text), source))
        })
        .collect();
    let compiled: HashMap<_, _> = wanted
        .into_par_iter()
        .map(|(key, source)| Ok((key, cubins.get(source, key.0)?)))
        .collect::<Result<_>>()?;
    let load = |card: &OpenCard| -> Result<Vec<Function>> {
        let load_one = |source: &Source| {
            Function::load(
                &card.stream,
                &compiled[&(card.card.compute_capability, &source.text)],
                source.name,
            )
        };
        card.unloaded().iter().map(load_one).collect()
    };
    let loaded = cards.iter().map(load).collect::<Result<Vec<_>>>()?;
    let count = loaded.iter().map(|functions| functions.len() as u64).sum();
    for (card, functions) in cards.iter_mut().zip(loaded) {
        card.functions.extend(functions);
    }
    Ok(count)
}

/// Makes the first of `among` wait for what the others have been given so far.
pub(crate) fn join(cards: &[OpenCard], among: &BTreeSet<usize>) -> Result<()> {
    let mut among = among.iter().map(|&card| &cards[card]);
    let Some(first) = among.next() else { return Ok(()) };
    among.try_for_each(|other| {
        other.stream.record(&other.marker)?;
        first.stream.wait_for(&other.marker)
    })
}

/// Makes the others of `among` wait for what the first has been given so far.
pub(crate) fn fork(cards: &[OpenCard], among: &BTreeSet<usize>) -> Result<()> {
    let mut among = among.iter().map(|&card| &cards[card]);
    let (Some(first), 1..) = (among.next(), among.len()) else { return Ok(()) };
    first.stream.record(&first.marker)?;
    among.try_for_each(|other| other.stream.wait_for(&first.marker))
}

//! Choosing an adapter's tile sizes by timing them, the first time that it is used.
//!
//! No choice changes a bit of any result, except that of cooperative matrices, which prefill alone
//! uses. So the sizes that set the order of a sum (the lanes, `key_block`, `splits`) are not tuned.

mod marks;
mod probe;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use laguna_shaders::Tiling;
use marks::Marks;
use probe::Probe;

use super::{Adapter, Gpu};
use crate::DeviceError;
use crate::disk_cache::{DiskCache, digest};

/// Raise it when the files' layout, the knobs or their probes change.
const FORMAT: u32 = 2;
/// After this long, the knobs that are left keep their usual values.
const PATIENCE: Duration = Duration::from_secs(4);
/// Another value must take at most this share of the usual one's time, since timings are noisy.
const CLEAR_WIN: f64 = 0.95;

/// A field of the [`Tiling`] that is tuned.
pub struct Knob {
    pub name: &'static str,
    /// Those to try beside the usual one.
    pub values: Vec<u32>,
    field: fn(&mut Tiling) -> &mut u32,
    probe: Probe,
}

impl Knob {
    pub fn set(&self, mut tiling: Tiling, value: u32) -> Tiling {
        *(self.field)(&mut tiling) = value;
        tiling
    }

    fn get(&self, mut tiling: Tiling) -> u32 {
        *(self.field)(&mut tiling)
    }
}

/// The knobs of a device that starts from `usual`, those with the most to gain first.
pub fn knobs(usual: Tiling, matrix_size: Option<u32>) -> Vec<Knob> {
    macro_rules! knob {
        ($field:ident $(in $part:ident)?, $values:expr, $probe:ident) => {
            Knob {
                name: stringify!($field),
                values: $values.to_vec(),
                field: |tiling| &mut tiling$(.$part)?.$field,
                probe: Probe::$probe,
            }
        };
    }
    let mut knobs = if usual.blocking.staged_prefill {
        vec![
            knob!(matrix_size, matrix_size.as_slice(), Prefill),
            knob!(unroll, [32], Verify),
            knob!(decode_rows in blocking, [8], Verify),
            knob!(prefill_rows in blocking, [32], Prefill),
        ]
    } else {
        vec![
            knob!(prefill_rows in blocking, [8, 16], Prefill),
            knob!(queries in blocking, [24], Attention),
            knob!(decode_rows in blocking, [8, 16], Verify),
            knob!(unroll, [4], OneRow),
        ]
    };
    knobs.retain(|knob| !knob.values.is_empty());
    knobs
}

/// One adapter's files in the cache.
#[derive(Clone)]
pub(super) struct Files {
    cache: DiskCache,
    stem: String,
    /// A new driver or new kernels make the files stale.
    version: String,
}

impl Files {
    fn new(cache: &DiskCache, adapter: &Adapter, portable: bool) -> Self {
        let usual = adapter.tiling(portable);
        let setting =
            format!("{FORMAT} {} {} {usual:?}", env!("CARGO_PKG_VERSION"), adapter.name());
        let templates = laguna_shaders::TEMPLATES.iter().map(|(_, source)| *source);
        Self {
            cache: cache.clone(),
            stem: digest([&adapter.model()[..], if portable { " portable" } else { "" }]),
            version: digest(templates.chain([&setting[..]])),
        }
    }

    fn name(&self, extension: &str) -> String {
        format!("{}.{extension}", self.stem)
    }

    pub(super) fn read(&self, extension: &str) -> Option<Vec<u8>> {
        self.cache.read(&self.name(extension), &self.version)
    }

    pub(super) fn write(&self, extension: &str, contents: &[u8]) {
        self.cache.write(&self.name(extension), &self.version, contents);
    }
}

impl Adapter {
    /// Opens the adapter as a user gets it: tuned, unless `LAGUNA_WGPU_TUNE` is 0, and with the
    /// pipelines of earlier runs.
    pub async fn open_tuned(&self, portable: bool) -> Result<Gpu, DeviceError> {
        let cache = DiskCache::new("LAGUNA_WGPU_CACHE", "wgpu");
        let tunes = std::env::var_os("LAGUNA_WGPU_TUNE").is_none_or(|value| value != "0");
        let tiling = if tunes { Some(self.tuned(portable, &cache).await) } else { None };
        let mut gpu = self.open(portable, tiling).await?;
        gpu.pipelines.keep_in(&gpu.handle.device, Files::new(&cache, self, portable));
        Ok(gpu)
    }

    /// The tile sizes that `cache` holds for the adapter, after finding them if it has none.
    pub async fn tuned(&self, portable: bool, cache: &DiskCache) -> Tiling {
        let (usual, files) = (self.tiling(portable), Files::new(cache, self, portable));
        let knobs = knobs(usual, self.matrix_size().filter(|_| !portable));
        let lock = cache.lock(&files.name("lock"));
        let marks = Marks::read(&files);
        // The mark of a process that is still tuning says nothing, and its work would spoil timings.
        for name in marks.left().filter(|_| lock.is_ok()) {
            tracing::warn!(
                "{name} is not tuned, since a start ended while it was tried; to try again, delete the \
                 wgpu cache (see LAGUNA_WGPU_CACHE)"
            );
        }
        if let Some(tiling) = files.read("tiles").and_then(|file| restore(&file, usual, &knobs)) {
            return tiling;
        }
        let Ok(_lock) = lock else {
            tracing::info!(
                "another process is tuning {}, so this one has the usual tiles",
                self.name()
            );
            return usual;
        };

        let (started, mut tiling, mut device) = (Instant::now(), usual, None);
        let unmarked = knobs.iter().filter(|knob| marks.left().all(|name| name != knob.name));
        for knob in unmarked.take_while(|_| started.elapsed() < PATIENCE) {
            match marks.during(knob.name, self.turn(knob, tiling, portable, &mut device)).await {
                Ok(best) => tiling = best,
                Err(error) => tracing::warn!("{} is not tuned: {error}", knob.name),
            }
        }
        let chosen: BTreeMap<_, _> =
            knobs.iter().map(|knob| (knob.name, knob.get(tiling))).collect();
        let chosen = serde_json::json!(chosen).to_string();
        tracing::info!("tuned {} in {:.1?}: {chosen}", self.name(), started.elapsed());
        files.write("tiles", chosen.as_bytes());
        tiling
    }

    /// `tiling` with the knob at its best. `device` is not the one that will run the model, and is
    /// dropped after an error, so a candidate that the driver refuses does no harm.
    async fn turn(
        &self,
        knob: &Knob,
        tiling: Tiling,
        portable: bool,
        device: &mut Option<Gpu>,
    ) -> Result<Tiling, DeviceError> {
        let others = knob.values.iter().map(|&value| knob.set(tiling, value));
        let candidates: Vec<Tiling> = [tiling].into_iter().chain(others).collect();
        let mut gpu = match device.take() {
            Some(gpu) => gpu,
            // Only the first knob may need more features, so this device has all that are needed.
            None => self.open(portable, candidates.last().copied()).await?,
        };
        let times = knob.probe.time(&mut gpu, &candidates).await?;
        tracing::debug!("{} at {} and {:?}: {times:?}", knob.name, knob.get(tiling), knob.values);
        let best = candidates[winner(&times)];
        *device = Some(gpu);
        Ok(best)
    }
}

/// The fastest, if it clearly beats the first.
fn winner(times: &[Duration]) -> usize {
    let clear = (1..times.len()).filter(|&index| times[index] < times[0].mul_f64(CLEAR_WIN));
    clear.min_by_key(|&index| times[index]).unwrap_or(0)
}

/// The tiling in a file, if it has a value for each knob that tuning could have chosen.
fn restore(file: &[u8], usual: Tiling, knobs: &[Knob]) -> Option<Tiling> {
    let chosen: BTreeMap<String, u32> = serde_json::from_slice(file).ok()?;
    knobs.iter().try_fold(usual, |tiling, knob| {
        let value = *chosen.get(knob.name)?;
        (value == knob.get(usual) || knob.values.contains(&value)).then(|| knob.set(tiling, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_value_stays_unless_another_is_clearly_faster() {
        let winner_of = |times: [u64; 3]| winner(&times.map(Duration::from_micros));
        assert_eq!(winner_of([100, 97, 120]), 0);
        assert_eq!(winner_of([100, 90, 80]), 2);
    }

    #[test]
    fn a_file_can_only_choose_among_the_values_that_are_tried() {
        let (usual, knobs) = (Tiling::SOFTWARE, knobs(Tiling::SOFTWARE, None));
        let with_rows = |rows: u32| {
            let file =
                format!(r#"{{"prefill_rows":{rows},"queries":24,"decode_rows":4,"unroll":1}}"#);
            restore(file.as_bytes(), usual, &knobs)
        };
        let blocking =
            laguna_compiler::Blocking { prefill_rows: 16, queries: 24, ..usual.blocking };
        assert_eq!(with_rows(16), Some(Tiling { blocking, ..usual }));
        assert_eq!(with_rows(0), None);
        assert_eq!(restore(b"{}", usual, &knobs), None);
    }
}

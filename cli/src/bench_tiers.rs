//! `bench --restore-tokens`: a prefix that is computed, against one that comes back from each tier.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use laguna_runtime::{Engine, Request, Tier};
use pollster::block_on;
use serde_json::{Value, json};

use crate::bench::arbitrary_prompt;

/// Each time is that to the first token of a prompt one token longer than the prefix.
pub(crate) fn report(engine: &mut Engine, tokens: usize, folder: Option<&Path>) -> Result<Value> {
    let prompt = arbitrary_prompt(tokens + 1, engine.limits().vocab_size, 2);
    // So that what an earlier run left on the disk is not found.
    let salt = format!("{:?}", SystemTime::now());
    let first_token = |engine: &mut Engine| -> Result<_> {
        let mut request = Request::new(prompt.clone(), 1);
        (request.logprobs, request.cache_salt) = (Some(1), Some(salt.clone()));
        let started = Instant::now();
        engine.submit(request)?;
        loop {
            if let Some(update) = block_on(engine.step())?.pop() {
                return Ok((started.elapsed().as_secs_f64(), update));
            }
        }
    };
    let (computed, _) = first_token(engine)?;
    let (on_device, expected) = first_token(engine)?;
    let mut report =
        json!({ "tokens": tokens, "computed_seconds": computed, "device_seconds": on_device });
    let load = engine.load();
    for (name, tier, load) in
        [("host", Tier::Host, load.host_tier), ("disk", Tier::Disk, load.disk_tier)]
    {
        if load.limit_bytes == 0 {
            continue;
        }
        block_on(engine.push_down_to(tier))?;
        folder.filter(|_| tier == Tier::Disk).map_or(Ok(()), uncache)?;
        let (seconds, update) = first_token(engine)?;
        ensure!(
            update.cached_tokens == expected.cached_tokens,
            "the {name} tier kept only {} of {tokens} tokens; give it more room",
            update.cached_tokens
        );
        ensure!(update.logprobs == expected.logprobs, "the {name} tier changed the result");
        report[format!("{name}_seconds")] = seconds.into();
    }
    Ok(report)
}

pub(crate) fn as_text(report: &Value) -> String {
    let Some(computed) = report["computed_seconds"].as_f64() else { return String::new() };
    let tiers = ["device", "host", "disk"].into_iter().filter_map(|name| {
        let seconds = report[format!("{name}_seconds")].as_f64()?;
        Some(format!(
            "  from the {name}: {seconds:.3} s, {:.0} times as fast\n",
            computed / seconds
        ))
    });
    format!("\nA prefix of {} tokens, computed: {computed:.3} s\n", report["tokens"])
        + &tiers.collect::<String>()
}

/// Takes the tier's files out of the system's own cache, as a reboot would. Only Linux offers that.
fn uncache(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder.join(laguna_runtime::TierSizes::FOLDER))? {
        let file = File::options().write(true).open(entry?.path())?;
        file.sync_all()?;
        #[cfg(target_os = "linux")]
        #[expect(unsafe_code)]
        // SAFETY: the descriptor is open, and advice changes no contents.
        unsafe {
            libc::posix_fadvise(
                std::os::fd::AsRawFd::as_raw_fd(&file),
                0,
                0,
                libc::POSIX_FADV_DONTNEED,
            );
        }
    }
    Ok(())
}

//! Prometheus metrics under vLLM's names, which dashboards and routers already know.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use laguna_chat::Notice;
use laguna_runtime::{Load, Update};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

type ByTier<M> = Family<[(&'static str, &'static str); 1], M>;

pub(crate) struct Metrics {
    registry: Registry,
    cache_config: Family<[(&'static str, usize); 2], Gauge>,
    running: Gauge,
    waiting: Gauge,
    cache_usage: Gauge<f64, AtomicU64>,
    preemptions: Counter,
    expert_hits: Counter,
    expert_misses: Counter,
    expert_bytes: Counter,
    prompt_tokens: Counter,
    generation_tokens: Counter,
    successes: Family<[(&'static str, &'static str); 1], Counter>,
    drafts: Counter,
    draft_tokens: Counter,
    accepted_tokens: Counter,
    accepted_by_position: Family<[(&'static str, usize); 1], Counter>,
    cached_tokens: Counter,
    cache_queries: Counter,
    cache_hits: Counter,
    tier_bytes: ByTier<Gauge>,
    tier_limit: ByTier<Gauge>,
    restored_tokens: ByTier<Counter>,
    restore_seconds: ByTier<Counter<f64, AtomicU64>>,
    malformed_calls: Counter,
    first_token_time: Histogram,
    queue_time: Histogram,
    prefill_time: Histogram,
    gap_time: Histogram,
    time_per_token: Histogram,
    total_time: Histogram,
    decode_time: Histogram,
    prompt_length: Histogram,
    answer_length: Histogram,
}

/// The lowest bound of a histogram, and how many powers of ten it spans.
type Range = (f64, i32);
const SECONDS: Range = (0.001, 7);
const TOKENS: Range = (1.0, 7);

/// The positions in a page of the cache, which vLLM calls a block.
const PAGE_TOKENS: usize = 16;

impl Metrics {
    pub(crate) const CONTENT_TYPE: &str =
        "application/openmetrics-text; version=1.0.0; charset=utf-8";

    pub(crate) fn new(model_name: &str) -> Self {
        // The client library writes label values as they are, and a name may be a Windows path.
        let name = model_name.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let mut registry = Registry::with_labels([("engine".into(), "0".into())].into_iter());
        let cache_config =
            add(&mut registry, "cache_config_info", "The cache's size, in the labels");
        let all = registry.sub_registry_with_label(("model_name".into(), name.into()));
        Self {
            cache_config,
            running: add(all, "num_requests_running", "Sequences that hold cache pages"),
            waiting: add(all, "num_requests_waiting", "Sequences that wait for room"),
            cache_usage: add(all, "kv_cache_usage_perc", "Share of the cache in use, from 0 to 1"),
            preemptions: add(all, "num_preemptions", "Times that a sequence gave up its pages"),
            expert_hits: add(all, "expert_cache_hits", "Experts that a step found on the card"),
            expert_misses: add(all, "expert_cache_misses", "Experts that were only in host memory"),
            expert_bytes: add(all, "expert_cache_copied_bytes", "Experts' bytes sent to cards"),
            prompt_tokens: add(all, "prompt_tokens", "Prompt tokens processed"),
            generation_tokens: add(all, "generation_tokens", "Tokens generated"),
            successes: add(all, "request_success", "Sequences that ran to their end"),
            drafts: add(all, "spec_decode_num_drafts", "Rounds of drafting"),
            draft_tokens: add(all, "spec_decode_num_draft_tokens", "Draft tokens verified"),
            accepted_tokens: add(all, "spec_decode_num_accepted_tokens", "Draft tokens accepted"),
            accepted_by_position: add(
                all,
                "spec_decode_num_accepted_tokens_per_pos",
                "Draft tokens accepted, by their position in the round",
            ),
            cached_tokens: add(all, "prompt_tokens_cached", "Prompt tokens taken from the cache"),
            cache_queries: add(all, "prefix_cache_queries", "Tokens looked for in the cache"),
            cache_hits: add(all, "prefix_cache_hits", "Tokens found in the cache"),
            tier_bytes: add(all, "kv_cache_tier_bytes", "What a tier below the device holds"),
            tier_limit: add(all, "kv_cache_tier_limit_bytes", "The most that it may hold"),
            restored_tokens: add(all, "kv_cache_restored_tokens", "Tokens copied back from a tier"),
            restore_seconds: add(all, "kv_cache_restore_seconds", "Time that those copies took"),
            malformed_calls: add(all, "malformed_tool_calls", "Tool calls that became content"),
            first_token_time: histogram(
                all,
                "time_to_first_token_seconds",
                "Wait for the first token",
                SECONDS,
            ),
            queue_time: histogram(all, "request_queue_time_seconds", "Wait for room", SECONDS),
            prefill_time: histogram(
                all,
                "request_prefill_time_seconds",
                "Time from the first step to the first token",
                SECONDS,
            ),
            gap_time: histogram(
                all,
                "inter_token_latency_seconds",
                "Time between a sequence's steps",
                SECONDS,
            ),
            time_per_token: histogram(
                all,
                "request_time_per_output_token_seconds",
                "Decode time for each token after the first",
                SECONDS,
            ),
            total_time: histogram(all, "e2e_request_latency_seconds", "Time to the end", SECONDS),
            decode_time: histogram(
                all,
                "request_decode_time_seconds",
                "Time from the first token to the last",
                SECONDS,
            ),
            prompt_length: histogram(all, "request_prompt_tokens", "Prompt length", TOKENS),
            answer_length: histogram(all, "request_generation_tokens", "Answer length", TOKENS),
            registry,
        }
    }

    /// Makes every labelled series exist from the start, so that rates over it are defined.
    pub(crate) fn announce(&self, max_drafts: usize, cache_tokens: usize) {
        let size = [("block_size", PAGE_TOKENS), ("num_gpu_blocks", cache_tokens / PAGE_TOKENS)];
        self.cache_config.get_or_create(&size).set(1);
        for position in 0..max_drafts {
            self.accepted_by_position.get_or_create(&[("position", position)]).inc_by(0);
        }
        for reason in ["stop", "length"] {
            self.successes.get_or_create(&[("finished_reason", reason)]).inc_by(0);
        }
    }

    pub(crate) fn record(&self, notice: Notice<'_>) {
        match notice {
            Notice::Load(load) => self.record_load(load),
            Notice::Started(waited) => self.queue_time.observe(waited.as_secs_f64()),
            Notice::Prefilled(took) => self.prefill_time.observe(took.as_secs_f64()),
            Notice::Update { update, prompt_tokens } => self.record_update(update, prompt_tokens),
        }
    }

    fn record_load(&self, load: Load) {
        self.running.set(load.running as i64);
        self.waiting.set(load.waiting as i64);
        self.cache_usage.set(load.cache_usage);
        for (counter, total) in [
            (&self.preemptions, load.preemptions),
            (&self.expert_hits, load.expert_hits),
            (&self.expert_misses, load.expert_misses),
            (&self.expert_bytes, load.expert_bytes_copied),
        ] {
            counter.inc_by(total.saturating_sub(counter.get()));
        }
        for (name, tier) in [("host", load.host_tier), ("disk", load.disk_tier)] {
            let label = &[("tier", name)];
            for (gauge, bytes) in
                [(&self.tier_bytes, tier.bytes), (&self.tier_limit, tier.limit_bytes)]
            {
                gauge.get_or_create(label).set(bytes.try_into().unwrap_or(i64::MAX));
            }
            let tokens = self.restored_tokens.get_or_create(label);
            tokens.inc_by(tier.restored_tokens.saturating_sub(tokens.get()));
            let seconds = self.restore_seconds.get_or_create(label);
            seconds.inc_by((tier.restore_time.as_secs_f64() - seconds.get()).max(0.0));
        }
    }

    fn record_update(&self, update: &Update, prompt_tokens: usize) {
        self.prompt_tokens.inc_by(prompt_tokens as u64);
        let cached_tokens = update.cached_tokens.min(prompt_tokens) as u64;
        self.cached_tokens.inc_by(cached_tokens);
        self.cache_queries.inc_by(prompt_tokens as u64);
        self.cache_hits.inc_by(cached_tokens);
        self.generation_tokens.inc_by(update.tokens.len() as u64);
        self.drafts.inc_by(u64::from(update.drafted > 0));
        self.draft_tokens.inc_by(update.drafted as u64);
        self.accepted_tokens.inc_by(update.accepted as u64);
        for position in 0..update.accepted {
            self.accepted_by_position.get_or_create(&[("position", position)]).inc();
        }
    }

    pub(crate) fn record_first_token(&self, waited: Duration) {
        self.first_token_time.observe(waited.as_secs_f64());
    }

    pub(crate) fn record_gap(&self, waited: Duration) {
        self.gap_time.observe(waited.as_secs_f64());
    }

    pub(crate) fn record_malformed_calls(&self, calls: usize) {
        self.malformed_calls.inc_by(calls as u64);
    }

    /// `first` and `last` are the times from the start to those tokens.
    pub(crate) fn record_success(
        &self,
        reason: &'static str,
        prompt_tokens: usize,
        tokens: usize,
        first: Duration,
        last: Duration,
    ) {
        self.successes.get_or_create(&[("finished_reason", reason)]).inc();
        self.prompt_length.observe(prompt_tokens as f64);
        self.answer_length.observe(tokens as f64);
        self.total_time.observe(last.as_secs_f64());
        let decoding = (last - first).as_secs_f64();
        self.decode_time.observe(decoding);
        if tokens > 1 {
            self.time_per_token.observe(decoding / (tokens - 1) as f64);
        }
    }

    pub(crate) fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}

/// Registers a new metric. The library appends `_total` to a counter's name.
fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(format!("vllm:{name}"), help, metric.clone());
    metric
}

/// Registers a new histogram whose bounds go 1, 2, 5, 10 and so on.
fn histogram(
    registry: &mut Registry,
    name: &str,
    help: &str,
    (lowest, powers): Range,
) -> Histogram {
    let steps = (0..powers).flat_map(|power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power)));
    let histogram = Histogram::new(steps.map(|step| step / lowest.recip()));
    registry.register(format!("vllm:{name}"), help, histogram.clone());
    histogram
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_have_vllms_names_and_escaped_labels() {
        let metrics = Metrics::new(r#"C:\"m""#);
        metrics.announce(2, 64);
        let text = metrics.encode();
        let labels = r#"engine="0",model_name="C:\\\"m\"""#;
        for line in [
            r#"vllm:cache_config_info{engine="0",block_size="16",num_gpu_blocks="4"} 1"#.to_owned(),
            format!("vllm:num_requests_running{{{labels}}} 0"),
            format!(
                r#"vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels},position="1"}} 0"#
            ),
        ] {
            assert!(text.lines().any(|written| written == line), "no {line} in {text}");
        }
    }
}

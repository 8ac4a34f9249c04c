//! The flags for sampling, which `run` and `serve` share.

use laguna_chat::top_k_from_signed;
use laguna_server::SamplingOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct SamplingArgs {
    /// 0 always takes the likeliest token [default: the checkpoint's, else 1]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 or -1 is all [default: the checkpoint's, else 20]
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = top_k)]
    top_k: Option<u32>,
    /// Draw from the likeliest tokens that add up to P [default: the checkpoint's, else 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less than P times as likely as the likeliest [default: the checkpoint's, else 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer [default: the checkpoint's, else 1]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Taken once from the logit of a token in the answer [default: the checkpoint's, else 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Taken for each time that the token is in the answer [default: the checkpoint's, else 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Makes sampling repeatable [default: a fresh one for each answer]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

fn top_k(text: &str) -> anyhow::Result<u32> {
    top_k_from_signed(text.parse()?).map_err(anyhow::Error::msg)
}

impl SamplingArgs {
    pub(crate) fn options(&self) -> SamplingOptions {
        let mut options = SamplingOptions::default();
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repetition_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.seed = self.seed;
        options
    }
}

//! The flags for sampling, which `run` and `serve` share.

use laguna_server::SamplingOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub(crate) struct SamplingArgs {
    /// 0 always takes the likeliest token [default: the checkpoint's, else 1]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 is all [default: the checkpoint's, else 20]
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Draw from the likeliest tokens that add up to P [default: the checkpoint's, else 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less than P times as likely as the likeliest [default: the checkpoint's, else 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
}

impl SamplingArgs {
    pub(crate) fn options(&self) -> SamplingOptions {
        let mut options = SamplingOptions::default();
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options
    }
}

//! What the fuzz targets share.

use laguna_compiler::Model;
use laguna_compiler::config::Config;

/// A config that was accepted must give graphs, or an error.
pub fn build_graphs(config: Config) {
    // Valid, but slow. The runtime checks the count of experts against the tensors first.
    if config.body().layers.iter().map(|layer| 1 + layer.mlp.expert_count()).sum::<u32>() > 200 {
        return;
    }
    let model = match &config {
        Config::Target(target) => Model::new(target, None),
        Config::Drafter(drafter) => Model::new(&drafter.stand_in_target(), Some(drafter)),
    };
    drop(model);
}

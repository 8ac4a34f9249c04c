//! Which safetensors files make a model.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{INDEX, ModelFiles, SINGLE};
use crate::LoadError;
use crate::paths::is_inside;

impl ModelFiles {
    /// Whether nothing suggests that weights were meant to be here.
    pub(in crate::checkpoint) fn is_config_only(&self) -> bool {
        !self.folder.names().iter().any(|name| name.contains(".safetensors"))
    }

    /// The safetensors files, which are all there.
    pub(in crate::checkpoint) fn shards(&self) -> Result<Vec<String>, LoadError> {
        // As in transformers, a single file wins over an index that an earlier save left behind.
        if self.folder.has(SINGLE) {
            return Ok(vec![SINGLE.into()]);
        }
        let index = self.json(INDEX)?;
        let index = index
            .ok_or_else(|| self.lacks(&format!("no weights: it has no {SINGLE} and no {INDEX}")))?;
        let shards = shards_in(&index).map_err(|why| LoadError::at(&self.path_of(INDEX), why))?;
        self.folder.expect_all("shard", &shards)?;
        Ok(shards)
    }
}

fn shards_in(index: &Value) -> Result<Vec<String>, String> {
    let names = index["weight_map"].as_object().map(|map| map.values().map(Value::as_str));
    let names: BTreeSet<&str> =
        names.and_then(Iterator::collect).ok_or("`weight_map` must map tensors to file names")?;
    match names.iter().find(|name| !is_inside(name)) {
        Some(shard) => Err(format!("the shard `{shard}` lies outside the model's folder")),
        None => Ok(names.into_iter().map(str::to_owned).collect()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_names_each_shard_once_and_none_outside_its_folder() {
        let index = json!({ "weight_map": { "a": "2.st", "b": "1.st", "c": "2.st" } });
        assert_eq!(shards_in(&index).unwrap(), ["1.st", "2.st"]);
        let error = shards_in(&json!({ "weight_map": { "a": "../a.st" } })).unwrap_err();
        assert_eq!(error, "the shard `../a.st` lies outside the model's folder");
    }
}

//! Typed access to a JSON object, with errors that name the key.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ConfigError;

/// One object of a config. A key that is `null` counts as absent.
pub(super) struct Keys<'a> {
    object: &'a Map<String, Value>,
    /// Empty, or the path to this object and a dot.
    prefix: String,
}

impl<'a> Keys<'a> {
    pub(super) fn root(json: &'a Value) -> Result<Self, ConfigError> {
        let object = json.as_object().ok_or(ConfigError("expected a JSON object".into()))?;
        Ok(Self::new(object, String::new()))
    }

    pub(super) fn new(object: &'a Map<String, Value>, prefix: String) -> Self {
        Self { object, prefix }
    }

    pub(super) fn value(&self, key: &str) -> Option<&'a Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub(super) fn error(&self, key: &str, problem: impl std::fmt::Display) -> ConfigError {
        ConfigError(format!("`{}{key}` {problem}", self.prefix))
    }

    pub(super) fn child(&self, key: &str) -> Result<Option<Self>, ConfigError> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let object = value.as_object().ok_or_else(|| self.error(key, "must be an object"))?;
        Ok(Some(Self { object, prefix: format!("{}{key}.", self.prefix) }))
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ConfigError> {
        let parsed = self.value(key).map(T::deserialize).transpose();
        parsed.map_err(|error| self.error(key, format_args!("is malformed: {error}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ConfigError> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// A count within `range`; required unless there is a `default`.
    pub(super) fn size(
        &self,
        key: &str,
        range: RangeInclusive<u32>,
        default: Option<u32>,
    ) -> Result<u32, ConfigError> {
        self.within(key, self.get(key)?.or(default), range)
    }

    /// Checks a count that was found under `key`.
    pub(super) fn within(
        &self,
        key: &str,
        size: Option<u32>,
        range: RangeInclusive<u32>,
    ) -> Result<u32, ConfigError> {
        let size = size.ok_or_else(|| self.error(key, "is missing"))?;
        if !range.contains(&size) {
            let (least, most) = range.into_inner();
            return Err(self.error(key, format_args!("is {size}; supported: {least} to {most}")));
        }
        Ok(size)
    }

    /// A number above 0, if the key is there.
    pub(super) fn positive(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        match self.get::<f64>(key)? {
            Some(value) if !(value as f32 > 0.0 && (value as f32).is_finite()) => {
                Err(self
                    .error(key, format_args!("is {value}, but must be a positive 32-bit float")))
            }
            value => Ok(value),
        }
    }

    /// A list with one entry for each layer, if the key is there.
    pub(super) fn per_layer<T: DeserializeOwned>(
        &self,
        key: &str,
        layers: u32,
    ) -> Result<Option<Vec<T>>, ConfigError> {
        match self.get::<Vec<T>>(key)? {
            Some(list) if list.len() != layers as usize => {
                let problem = format!("has {} entries for {layers} layers", list.len());
                Err(self.error(key, problem))
            }
            list => Ok(list),
        }
    }

    /// Refuses the key if it has any value but `supported`.
    pub(super) fn only(&self, key: &str, supported: impl Into<Value>) -> Result<(), ConfigError> {
        let supported = supported.into();
        match self.value(key) {
            Some(value) if *value != supported && supported.is_null() => {
                Err(self.error(key, "is not supported"))
            }
            Some(value) if *value != supported => {
                Err(self.error(key, format_args!("is {value}, but only {supported} is supported")))
            }
            _ => Ok(()),
        }
    }
}

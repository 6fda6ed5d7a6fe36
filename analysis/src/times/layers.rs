//! Which layers hold the exposed time of a series.
//!
//! Prefetching can hide every layer's all-gather but the first, which has nothing to run beside:
//!
//! ```text
//! layer         layers.0   layers.1   layers.2   layers.3
//! exposed, ms   4.6        0.2        0.1        0.1         layers.0 holds 92%, and is named
//! exposed, ms   1.3        1.2        1.3        1.2         all hold their share, and none is named
//! ```

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rangeshim_protocol::{Layer, LayerNames};

use crate::thresholds::{LEAST_SHARE_IN_FEW_LAYERS, MOST_PART_OF_LAYERS};

/// The exposed time of a series in a typical step, by the layers of its calls. The key `None` has that of calls whose
/// layer is unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExposedByLayer(BTreeMap<Option<Layer>, u64>);

/// A few layers that hold most of a series' exposed time.
#[derive(Debug, PartialEq)]
pub struct ExposedLayers {
    pub layers: LayerNames,
    /// Their share of the series' exposed time.
    pub share: f64,
}

impl ExposedByLayer {
    pub(super) fn add(&mut self, layer: Option<Layer>, exposed_ns: u64) {
        let sum = self.0.entry(layer).or_default();
        *sum = sum.saturating_add(exposed_ns);
    }

    pub(super) fn merge(&mut self, other: ExposedByLayer) {
        other.0.into_iter().for_each(|(layer, exposed_ns)| self.add(layer, exposed_ns));
    }

    pub(super) fn divided_by(mut self, count: u64) -> ExposedByLayer {
        self.0.values_mut().for_each(|exposed_ns| *exposed_ns /= count.max(1));
        self
    }

    /// Each known layer with its exposed time, the greatest first.
    pub fn largest_first(&self) -> Vec<(&Layer, u64)> {
        let mut all =
            Vec::from_iter(self.0.iter().filter_map(|(layer, exposed_ns)| Some((layer.as_ref()?, *exposed_ns))));
        all.sort_by_key(|(_, exposed_ns)| Reverse(*exposed_ns));
        all
    }

    /// The fewest layers that hold most of the exposed time, if they are a small part of the series' layers.
    pub fn in_few_layers(&self) -> Option<ExposedLayers> {
        let total_ns: f64 = self.0.values().map(|exposed_ns| *exposed_ns as f64).sum();
        let all = self.largest_first();
        let most_layers = (MOST_PART_OF_LAYERS * all.len() as f64) as usize;
        let mut held_ns = 0.0;
        for (at, (_, exposed_ns)) in all.iter().enumerate().take(most_layers) {
            held_ns += *exposed_ns as f64;
            if held_ns > 0.0 && held_ns >= LEAST_SHARE_IN_FEW_LAYERS * total_ns {
                let layers = all[..=at].iter().map(|(layer, _)| *layer).collect();
                return Some(ExposedLayers { layers, share: held_ns / total_ns });
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_few_layers(unknown_ns: u64, of_layers: &[u64]) -> Option<String> {
        let mut exposed = ExposedByLayer::default();
        exposed.add(None, unknown_ns);
        for (number, exposed_ns) in of_layers.iter().enumerate() {
            exposed.add(Layer::of_module(&format!("layers.{number}")), *exposed_ns);
        }
        exposed.in_few_layers().map(|few| format!("{} {:.2}", few.layers, few.share))
    }

    #[test]
    fn layers_are_named_only_where_a_few_hold_most_of_the_time() {
        assert_eq!(in_few_layers(0, &[46, 2, 1, 1]).unwrap(), "layers.0 0.92");
        assert_eq!(in_few_layers(0, &[45, 0, 0, 5, 5, 45]).unwrap(), "layers.0, layers.5 0.90");
        assert_eq!(in_few_layers(0, &[13, 12, 13, 12]), None);
        assert_eq!(in_few_layers(0, &[0, 0, 0, 0]), None);
        assert_eq!(in_few_layers(0, &[9]), None);
    }

    #[test]
    fn time_in_calls_without_a_layer_is_not_laid_to_the_known_ones() {
        assert_eq!(in_few_layers(50, &[46, 2, 1, 1]), None);
    }
}

//! Keeps the `Policy` and `Plan` values that were most recently replaced, so that they can be reused when the same
//! selectors come back.
//!
//! Neither type is ever freed, because a hook may still be reading a value that has been replaced. Without reuse, the
//! memory of a server that calls `rangeshim_arm` and `rangeshim_disarm` for each request that it serves would grow for
//! ever.

use std::collections::VecDeque;

/// This many replaced values are kept for reuse. A program that cycles through more different sets of selectors than
/// this allocates new values each time.
const MOST: usize = 256;

pub struct Retired<T: 'static>(VecDeque<&'static T>);

impl<T> Default for Retired<T> {
    fn default() -> Retired<T> {
        Retired(VecDeque::new())
    }
}

impl<T> Retired<T> {
    pub fn add(&mut self, retired: &'static T) {
        self.0.truncate(MOST - 1);
        self.0.push_front(retired);
    }

    pub fn take(&mut self, fits: impl Fn(&T) -> bool) -> Option<&'static T> {
        let place = self.0.iter().position(|retired| fits(retired))?;
        self.0.remove(place)
    }
}

//! Keeps the latest policies and plans, so that equal ones can be used again.
//!
//! Neither is ever freed, because a hook may still be reading one that has been replaced. Without reuse, a server that arms
//! and disarms for each request would grow for ever.

use std::collections::VecDeque;

/// This many retired values are kept. A program that takes turns among more selections allocates new ones each time.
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

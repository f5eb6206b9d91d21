//! Holds today's JSON against a release's.

use std::mem::discriminant;
use std::path::Path;

use serde_json::Value;

#[track_caller]
pub fn read(file: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

/// `now` must have each field and list member of `then`, with its type, and its value too if `is_fixed(key)`. It may
/// have more.
#[track_caller]
pub fn assert_keeps(then: &Value, now: &Value, is_fixed: &dyn Fn(&str) -> bool, what: &str) {
    if let Some(loss) = first_loss(then, now, "", is_fixed) {
        panic!("{what}: {loss}");
    }
}

fn first_loss(then: &Value, now: &Value, key: &str, is_fixed: &dyn Fn(&str) -> bool) -> Option<String> {
    let is_kept = match (then, now) {
        (Value::Object(then), Value::Object(now)) => {
            return then.iter().find_map(|(key, then)| match now.get(key) {
                Some(now) => first_loss(then, now, key, is_fixed),
                None => Some(format!("{key:?} is gone")),
            });
        }
        (Value::Array(then), Value::Array(now)) => {
            // Each member must come after the one before it.
            let mut rest = now.iter();
            return then.iter().find_map(|then| {
                let Some(next) = rest.clone().next() else { return Some(format!("{key:?} has lost {then}")) };
                let is_found = rest.any(|now| first_loss(then, now, key, is_fixed).is_none());
                first_loss(then, next, key, is_fixed).filter(|_| !is_found)
            });
        }
        _ if is_fixed(key) => then == now,
        // Prose, such as a reason, is null when there is nothing to say.
        (Value::Null, _) | (Value::String(_), Value::Null) => true,
        _ => discriminant(then) == discriminant(now),
    };
    (!is_kept).then(|| format!("{key:?} was {then} and is {now}"))
}

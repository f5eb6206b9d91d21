//! The one reading of a size, for every flag and for the preload library's limit.

use parse_size::Config;

/// What a unit of one letter, as in `1M`, stands for. Released flags differ in this, and each keeps its meaning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Letter {
    /// `1M` is `1MiB`.
    Binary,
    /// `1M` is `1MB`.
    Decimal,
}

/// Reads `4096`, `256MiB` or `1.5GB`, of at least one byte.
pub fn parse_size(text: &str, letter: Letter) -> Result<u64, String> {
    let text = text.trim();
    // The crate wants a digit before the point, and no white space but the plain one.
    let plain =
        if text.starts_with('.') { "0" } else { "" }.to_owned() + &text.replace(char::is_whitespace, " ");
    let is_binary = letter == Letter::Binary && !text.ends_with(['b', 'B']);
    let config = if is_binary { Config::new().with_binary() } else { Config::new() };
    let bytes = config.parse_size(plain).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or_else(|| format!("{text:?} is not a size such as 4096, 256MiB or 4GB"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both(text: &str) -> [Option<u64>; 2] {
        [Letter::Binary, Letter::Decimal].map(|letter| parse_size(text, letter).ok())
    }

    #[test]
    fn only_a_unit_of_one_letter_depends_on_the_flag() {
        for (text, bytes) in [
            ("4096", 4096),
            ("7 b", 7),
            ("256MiB", 256 << 20),
            ("3ki", 3 << 10),
            ("1.5 GB", 1_500_000_000),
            (" 2\tkb ", 2000),
            (".5GiB", 1 << 29),
            ("2.MiB", 2 << 20),
            ("1e3", 1000),
            ("1_000", 1000),
        ] {
            assert_eq!(both(text), [Some(bytes); 2], "{text}");
        }
        assert_eq!(both("2g"), [Some(2 << 30), Some(2_000_000_000)]);
        assert_eq!(both("0.5 M"), [Some(1 << 19), Some(500_000)]);
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", ".", "0", "-1", "MiB", "1.2.3", "4 furlongs", "99999999999TiB", "1é"] {
            assert_eq!(both(text), [None; 2], "{text}");
        }
    }
}

#![no_main]

use gpulane::Metadata;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(metadata) = Metadata::from_bytes(bytes) {
        metadata.find(u64::MAX, usize::MAX);
        assert_eq!(Metadata::from_bytes(&metadata.to_bytes()).unwrap(), metadata);
    }
});

use crate::agent::{seal, unseal};
use crate::table::SIGNATURES;
use crate::wire::{Notice, put_frame, read_frame};
use crate::{VERSION, image};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Once a version is released, a change here needs a new one.
#[test]
fn version_1_has_these_calls_and_frames() {
    let table: String = SIGNATURES.concat().split_whitespace().collect();
    let mut frame = Vec::new();
    put_frame(&mut frame, Notice::Beat as u32, 2, 3, &[0xAB]);
    let found = (VERSION, hex(&image::digest(table.as_bytes())[..8]), hex(&frame));
    assert_eq!(found, (1, "32fa1dac2d2aa875".into(), "01000000060000000200000003000000ab".into()));
}

#[test]
fn another_version_is_refused_with_both_numbers() {
    assert_eq!(unseal(seal(&7).as_bytes()), Ok(7));
    let refusal = unseal::<u8>(br#"[9, {"new": true}]"#).unwrap_err();
    assert!(refusal.contains("version 9") && refusal.contains(&format!("version {VERSION}")), "{refusal}");
}

#[test]
fn a_frame_that_is_cut_short_or_too_long_is_an_error() {
    let mut frame = Vec::new();
    put_frame(&mut frame, 0, 0, 0, &[1, 2]);
    assert!(read_frame(&mut &frame[..], &mut Vec::new()).is_ok());
    assert!(read_frame(&mut &frame[..17], &mut Vec::new()).is_err());
    assert!(read_frame(&mut &[0xFF; 16][..], &mut Vec::new()).unwrap_err().to_string().contains("too long"));
}

#[test]
fn an_elf_file_ends_where_its_headers_say() {
    let file = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    assert_eq!(image::binary_len(|at, len| file.get(at..at + len)), Some(file.len()));
    assert!(image::is_whole(&file) && !image::is_whole(&file[..file.len() - 1]));
}

"""The file endings of pictures and of sound, for their readers and for advice on the task."""

_READABLE_PICTURES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm"
READABLE_SOUND = ".wav .wave .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .w64 .rf64 .sph"

# A phone's own formats are tried too, so that they are reported as unreadable and not passed over.
PICTURES = (*_READABLE_PICTURES.split(), ".heic", ".heif", ".avif")
SOUND = (*READABLE_SOUND.split(), ".m4a", ".aac", ".wma", ".webm", ".amr", ".mp4")

"""The smallest model of each keras.applications family that the survey's 410 cases leave out."""

from .cases import application

CASES = [
    application("DenseNet121"),
    application("EfficientNetB0", 64),
    application("InceptionResNetV2", 75),
    application("InceptionV3", 75),
    application("MobileNet"),
    application("NASNetMobile"),
    application("ResNet50"),
    application("VGG16"),
]

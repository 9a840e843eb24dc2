from pathlib import Path

from setuptools import find_namespace_packages, setup

ROOT = Path(__file__).parent


def read_requirements(*names: str) -> list[str]:
    texts = [(ROOT / "requirements" / f"{name}.txt").read_text(encoding="utf-8") for name in names]
    return [line for text in texts for line in text.splitlines() if line and not line.startswith("#")]


def find_packages(directory: str, name: str) -> list[str]:
    children = find_namespace_packages(directory, exclude=["*__pycache__"])
    return [name, *(f"{name}.{child}" for child in children)]


setup(
    name="mmfruit",
    version="0.7.0",
    description="Fruit detection and grading, as an MMDetection project",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    python_requires=">=3.14",
    package_dir={"mmfruit": "projects/fruit/mmfruit", "mmfruit.configs": "configs"},
    packages=find_packages("projects/fruit/mmfruit", "mmfruit") + find_packages("configs", "mmfruit.configs"),
    package_data={
        "mmfruit.configs.studies": ["*.toml"],
        "mmfruit.pretrained": ["*.onnx", "*.pth", "*.md"],
        "mmfruit.serving.static": ["*"],
    },
    install_requires=read_requirements("runtime"),
    extras_require={
        "openvino": read_requirements("openvino"),
        "mqtt": read_requirements("mqtt"),
        "modbus": read_requirements("modbus"),
        "count": read_requirements("mqtt", "modbus"),
        "serve": read_requirements("serve"),
        "train": read_requirements("train"),
        "all": read_requirements("train", "export", "openvino", "supervision", "mqtt", "modbus", "serve"),
        "dev": read_requirements("dev"),
    },
    entry_points={"console_scripts": ["mmfruit = mmfruit.cli:main"]},
)
